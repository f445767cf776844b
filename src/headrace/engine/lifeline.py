"""Has the kernel end a child's process group when this process goes, however it goes.

A child that is frozen, or stuck with the interpreter lock held, never reads the end of its channel.
Linux's parent-death signal would not do: it comes when the *thread* that started the child ends.
"""

import fcntl
import os
import signal
from io import FileIO


class Lifeline:
    """A pipe that nobody writes to. Its readers are sent SIGKILL once it has no writer."""

    def __init__(self) -> None:
        self.far_end, self._near_end = map(FileIO, os.pipe(), "rw")

    def tie(self, leader: int) -> None:
        """`leader` has inherited `far_end`, and leads a process group."""
        if hasattr(fcntl, "F_SETSIG"):
            fcntl.fcntl(self.far_end, fcntl.F_SETOWN, -leader)
            fcntl.fcntl(self.far_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.far_end, fcntl.F_SETFL, os.O_ASYNC)

    def cut(self) -> None:
        """End what is left of the group, such as a compiler that its leader had started."""
        self._near_end.close()
        self.far_end.close()
