"""The listening socket, taken before the model loads so that a busy port fails at once."""

import errno
import resource
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.util import find_spec

from headrace.errors import StartupError

BACKLOG = 2048
ACCEPTS_A_TURN = 32
GRPC_EXTRA = ["grpc", "grpc_health", "grpc_reflection", "grpc_tools"]
REMEDIES = {
    errno.EADDRINUSE: "the port is in use. Stop the program that has it, or give another {}",
    errno.EACCES: "this user may not take that port. Give a {} above 1023",
}


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Clients that connect while the model loads wait in the backlog, and are then answered."""
    with suppress(ValueError, OSError):  # each client takes a descriptor, and 1024 is a usual limit
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # a name that cannot be encoded is a TypeError
        remedy = REMEDIES.get(
            getattr(error, "errno", 0), "give an address of this machine as --host"
        )
        raise StartupError(f"Cannot listen on {host}:{port}: {remedy.format(flag)}.") from None


def entrances(listener: socket.socket) -> list[socket.socket]:
    """The listener under several descriptors, each of which the event loop is to serve.

    uvloop accepts one connection from each in a turn. With hundreds of streams a turn takes tens of
    milliseconds, so a burst of clients, and any probe behind it, would wait seconds at just one.
    """
    return [listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))]


def reserve_for_grpc(host: str, port: int | None) -> AbstractContextManager[socket.socket | None]:
    if port is None:
        return nullcontext()
    if not all(map(find_spec, GRPC_EXTRA)):
        raise StartupError(
            "--grpc-port needs the grpc extra. In Headrace's folder, run: pip install '.[grpc]'"
        )
    return listen(host, port, "--grpc-port")


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
