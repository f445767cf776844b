"""The front end's handle on an engine process."""

import logging
import math
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from headrace.config.engine import EngineConfig
from headrace.engine.channel import Channel, frame
from headrace.engine.child import ENVIRONMENT, Child, describe_exit
from headrace.engine.vitals import CHECK_SECONDS, LoadVitals
from headrace.errors import EngineError, StartupError
from headrace.protocol.messages import (
    Command,
    Failed,
    Ready,
    Report,
    Start,
    Submit,
    Vocabulary,
)

logger = logging.getLogger(__name__)

CLOSED = "The engine has been closed."
INTERRUPTED = "The engine was interrupted in the middle of a message. Start a new one."


class EngineClient:
    """Starts the process at once, so that it imports torch while the caller does other work.

    The process runs a module of ours, never the user's script, so that needs no `__main__` guard.
    """

    _backlog: Future[None] | None = None  # the last command that was left to the writer
    _interrupted = False
    local = True  # not on a cluster, where its work would not show as processor time

    def __init__(self) -> None:
        self._child = Child("headrace.engine", default_environment=ENVIRONMENT)
        self._channel = Channel[Report, Command](self._child.connection, Report)
        self._writer = ThreadPoolExecutor(1, "engine-writer")
        self.failure: str | None = None
        """Why the engine has stopped, once it has."""

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def gone(self) -> bool:
        return not self._child.alive

    def fileno(self) -> int:
        """Readable when `receive` would not block."""
        return self._channel.connection.fileno()

    def load(self, config: EngineConfig, folder: Path, replica: int = 0) -> None:
        self.local = config.distributed_executor_backend != "ray"
        self.send(Start(config, str(folder), replica))

    def learn(self, vocabulary: Vocabulary) -> None:
        self.send(vocabulary)

    def wait_until_ready(self) -> Ready:
        """For as long as it works, since it may have weights to download."""
        vitals = LoadVitals(self.pid, math.inf, self.local)
        reports: list[Report] = []
        try:
            while not reports:
                if self.failure or self._channel.readable_within(1000 * CHECK_SECONDS):
                    reports = self.receive()
                elif ailment := vitals.check(CHECK_SECONDS):
                    self.kill(ailment)
        except EngineError as error:
            raise StartupError(str(error)) from None
        assert isinstance(reports[0], Ready)
        return reports[0]

    def send(self, command: Command) -> None:
        """It never waits: a thread writes media, what does not fit at once, and what follows."""
        if self.failure:
            raise EngineError(self.failure)
        bulky = isinstance(command, Submit) and command.inputs
        if bulky or (self._backlog and not self._backlog.done()):
            self._backlog = self._writer.submit(self._write, command)
            return
        unsent = frame(command)
        try:
            with suppress(BlockingIOError):
                unsent = unsent[self._channel.connection.send(unsent, socket.MSG_DONTWAIT) :]
            if unsent:
                self._backlog = self._writer.submit(self._write, unsent)
        except ConnectionError:
            pass  # `receive` will say why it died
        except (KeyboardInterrupt, SystemExit, OSError):
            self._interrupted = True
            self._child.process.kill()  # `receive` then says that it died
            raise

    def kill(self, reason: str) -> None:
        """End the process without waiting: one that holds much memory takes seconds to go."""
        self.failure = self.failure or reason
        self._child.process.kill()

    def close(self, reason: str = CLOSED) -> None:
        """End the process, which frees the device, and wait until it is gone."""
        self.failure = self.failure or reason
        self._child.close()

    def _write(self, command: Command | bytes) -> None:
        try:
            self._channel.write(command if isinstance(command, bytes) else frame(command))
        except Exception as error:
            if not (self.failure or isinstance(error, ConnectionError)):
                logger.exception("A message could not be sent to the engine")
                self._child.process.terminate()  # `receive` then says that it died

    def receive(self) -> list[Report]:
        """Raises `EngineError` once the engine has stopped."""
        if self.failure:
            raise EngineError(self.failure)
        try:
            reports = self._channel.receive()
        except EOFError:
            ending = describe_exit("The engine process", self._child.process.wait())
            reports = [Failed(INTERRUPTED if self._interrupted else ending)]
        for report in reports:
            if isinstance(report, Failed):
                self.failure = self.failure or report.message
                raise EngineError(self.failure)
        return reports
