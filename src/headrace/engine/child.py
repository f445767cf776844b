"""Processes that run one of our modules, and never outlive this one."""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import IO

from headrace.engine.lifeline import Lifeline

# Defaults that must be set before torch loads. OpenMP's idle threads would spin for milliseconds,
# which makes a step five times slower beside one busy process.
ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}


class Child:
    """`close` ends the process and waits until it is gone, as does dropping this object.

    Its arguments are the descriptor of its end of a socket pair, and then those in `shared`.
    """

    def __init__(
        self,
        module: str,
        shared: Sequence[int] = (),
        stdin: IO[bytes] | None = None,
        default_environment: Mapping[str, str] | None = None,
    ) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno(), *shared]
            command = [module, *map(str, descriptors)]
            source = stdin or subprocess.DEVNULL
            self.process, lifeline = _start(command, source, descriptors, default_environment)
        self.close = weakref.finalize(
            self, _stop, self.process, self.connection, lifeline, os.getpid()
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None


def run_module(module: str, *arguments: str, stdin: bytes = b"") -> int:
    """Waits for its exit status. It prints to this process's streams."""
    process, lifeline = _start([module, *arguments], subprocess.PIPE)
    with process:
        try:
            process.communicate(stdin)
        finally:
            process.kill()
            lifeline.cut()
    return process.returncode


def describe_exit(who: str, status: int) -> str:
    if status >= 0:
        return f"{who} exited with status {status}. Its log says why."
    hint = " The system may have run out of memory." if -status == signal.SIGKILL else ""
    return f"{who} was ended by a signal ({signal.strsignal(-status)}).{hint}"


def _start(
    command: Sequence[str],
    stdin: IO[bytes] | int,
    descriptors: Sequence[int] = (),
    default_environment: Mapping[str, str] | None = None,
) -> tuple[subprocess.Popen[bytes], Lifeline]:
    paths = [path for path in sys.path if isinstance(path, str)]  # imports skip the others
    environment = {**(default_environment or {}), **os.environ}
    lifeline = Lifeline()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", *command],
        pass_fds=[*descriptors, lifeline.far_end.fileno()],
        stdin=stdin,
        env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        start_new_session=True,  # Ctrl-C is for the front end to handle
    )
    lifeline.tie(process.pid)
    return process, lifeline


def _stop(
    process: subprocess.Popen[bytes], connection: socket.socket, lifeline: Lifeline, owner: int
) -> None:
    if os.getpid() == owner:  # not in a fork of the parent
        process.kill()  # it holds nothing that needs saving
        process.wait()
    connection.close()
    lifeline.cut()
