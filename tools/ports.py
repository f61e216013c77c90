"""Loopback ports for servers that are told their port before they start."""

import socket
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """Yield a port on which a server can listen again and again, and which no other program is given in between."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
