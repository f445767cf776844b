"""What Ray runs on a node. It imports no torch."""

import socket

from headrace.engine.child import ENVIRONMENT, Child

TOKEN_BYTES = 32
# A machine that loses its power or its network closes no socket. These find that out in 20 s.
KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}


def keep_worker(module: str, engine: tuple[str, int], token: bytes) -> int:
    """Run a worker that is connected to `engine`, and return its exit status.

    It ends with either: it also watches the socket pair that joins it to this process.
    """
    with tune(socket.create_connection(engine)) as connection:
        connection.sendall(token)
        child = Child(module, [connection.fileno()], default_environment=ENVIRONMENT)
    return child.process.wait()


def tune(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
