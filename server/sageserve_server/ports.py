"""Addresses and ports."""

import socket

from sageserve.errors import PreconditionError


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reserve_port(host: str, port: int, shared: bool, setting: str = "port") -> socket.socket:
    """Bind the port without listening on it. With `shared`, this user's workers can bind it too."""
    family, socket_type, _, _, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    reserved = socket.socket(family, socket_type)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        # Set SO_REUSEPORT only after binding, or a port held by another server's workers would appear free.
        reserved.bind(socket_address)
    except OSError as error:
        reserved.close()
        raise PreconditionError(
            f"Cannot listen on {format_address(host, port)}: {error.strerror}. Choose another `{setting}`."
        ) from None
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, int(shared))
    return reserved
