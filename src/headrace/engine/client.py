"""The front end's handle on an engine process."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from headrace.config.engine import EngineConfig
from headrace.engine.channel import Channel
from headrace.engine.child import ENVIRONMENT, Child, describe_exit
from headrace.errors import EngineError, StartupError
from headrace.protocol.messages import (
    Command,
    Failed,
    Progress,
    Ready,
    Report,
    Start,
    Submit,
    Vocabulary,
)

logger = logging.getLogger(__name__)


class EngineClient:
    """Starts the process at once, so that it imports torch while the caller does other work.

    The process runs a module of ours, never the user's script, so that needs no `__main__` guard.
    """

    _backlog: Future[None] | None = None  # the last command that was left to the writer

    def __init__(self) -> None:
        self._child = Child("headrace.engine", default_environment=ENVIRONMENT)
        self._channel = Channel[Report, Command](self._child.connection, Report)
        self._writer = ThreadPoolExecutor(1, "engine-writer")
        self.failure: str | None = None
        """Why the engine has stopped, once it has."""

    @property
    def pid(self) -> int:
        return self._child.process.pid

    def fileno(self) -> int:
        """Readable when `receive` would not block."""
        return self._channel.connection.fileno()

    def load(self, config: EngineConfig, folder: Path) -> None:
        with suppress(ConnectionError):  # `wait_until_ready` will say why it died
            self._channel.send(Start(config, str(folder)))

    def learn(self, vocabulary: Vocabulary) -> None:
        with suppress(ConnectionError):
            self._channel.send(vocabulary)

    def wait_until_ready(self) -> Ready:
        try:
            while not (reports := self._receive()):
                pass
        except EngineError as error:
            raise StartupError(str(error)) from None
        assert isinstance(reports[0], Ready)
        return reports[0]

    def send(self, command: Command) -> None:
        """Media can take long to cross, so a thread writes them, and what must follow them."""
        if self.failure:
            raise EngineError(self.failure)
        bulky = isinstance(command, Submit) and command.inputs
        if bulky or (self._backlog and not self._backlog.done()):
            self._backlog = self._writer.submit(self._write, command)
            return
        try:
            self._channel.send(command)
        except ConnectionError:
            pass  # `receive` will say why it died
        except (KeyboardInterrupt, SystemExit, OSError):
            self.close("The engine was interrupted in the middle of a message. Start a new one.")
            raise

    def receive(self) -> list[Progress]:
        return [report for report in self._receive() if isinstance(report, Progress)]

    def close(self, reason: str = "The engine has been closed.") -> None:
        """End the process, which frees the device, and wait until it is gone."""
        self.failure = self.failure or reason
        self._child.close()

    def _write(self, command: Command) -> None:
        try:
            self._channel.send(command)
        except Exception as error:
            if not (self.failure or isinstance(error, ConnectionError)):
                logger.exception("A message could not be sent to the engine")
                self._child.process.terminate()  # `receive` then fails every request

    def _receive(self) -> list[Report]:
        if self.failure:
            raise EngineError(self.failure)
        try:
            reports = self._channel.receive()
        except EOFError:
            reports = [Failed(describe_exit("The engine process", self._child.process.wait()))]
        for report in reports:
            if isinstance(report, Failed):
                self.failure = self.failure or report.message
                raise EngineError(self.failure)
        return reports
