"""The workers of one model, wherever they run, and how they are started on this machine."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from socket import SHUT_RDWR, socket

from headrace.config.engine import EngineConfig
from headrace.engine.channel import Channel
from headrace.engine.child import Child, describe_exit
from headrace.engine.ranks.messages import Answer, Order
from headrace.platforms.collectives import LOOPBACK
from headrace.platforms.devices import choose_devices
from headrace.protocol.messages import Failed

WORKER = "headrace.engine.ranks.worker"


class Worker:
    """A thread reads its answers as they come, so that a death is seen whatever else goes on."""

    def __init__(
        self, connection: socket, address: str, device: int | None, fate: Callable[[], str]
    ) -> None:
        """`device` is the index of its accelerator. `fate` says how it ended, once it has."""
        self.address, self.device, self._fate = address, device, fate
        self._channel = Channel[Answer, Order](connection, Answer)
        self._sending = threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)

    def listen(self, hear: Callable[[Answer], None]) -> None:
        """`hear` is called on another thread. The last that it hears is `Failed`."""
        self._hear = hear
        if self._reader.ident is None:
            self._reader.start()

    def send(self, frame: bytes) -> None:
        with self._sending, suppress(OSError):  # the reader will say why it died
            self._channel.write(frame)

    def dismiss(self) -> None:
        """The worker reads the end of its channel, and exits."""
        with suppress(OSError):
            self._channel.connection.shutdown(SHUT_RDWR)

    def _read(self) -> None:
        try:
            while True:
                for answer in self._channel.receive():
                    self._hear(answer)
        except EOFError:
            self._hear(Failed(self._fate()))
        except Exception as error:
            self._hear(Failed(f"A rank sent a message that cannot be read: {error}"))


@dataclass
class Crew:
    workers: list[Worker]  # by rank
    address: str = LOOPBACK  # at which they can reach this process
    exclusive: bool = False  # each has a device of its own, and sees no other
    endings: list[Callable[[], object]] = field(default_factory=list)

    def close(self) -> None:
        for end in self.endings:
            end()


def start_locally(config: EngineConfig) -> Crew:
    crew = Crew([])
    for rank, device in enumerate(choose_devices(config)):
        child = Child(WORKER)
        fate = partial(_fate, rank, child)
        crew.workers.append(Worker(child.connection, LOOPBACK, device, fate))
        crew.endings.append(child.close)
    return crew


def _fate(rank: int, child: Child) -> str:
    return describe_exit(f"The process of rank {rank}", child.process.wait())
