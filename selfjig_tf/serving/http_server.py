"""An ASGI application on a background thread."""

import socket
import threading
from typing import Any, Self

import uvicorn

from ..errors import SelfJigError


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"


class HttpServer:
    """Listens from its creation, and answers for the duration of a `with` block. Port 0 takes a free one."""

    def __init__(self, app: Any, host: str, port: int, grace_seconds: float) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server(
                (host.strip("[]"), port), family=family, dualstack_ipv6=host.strip("[]") == "::"
            )
        except OSError as error:
            raise SelfJigError(
                f"Cannot listen on {format_address(host, port)}. Is another server using that port?"
            ) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._socket.getsockname()[1]
        self.address = format_address(host, self.port)
        options: dict[str, Any] = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "proxy_headers": False,
        }
        self._server = uvicorn.Server(
            uvicorn.Config(app, lifespan="off", timeout_graceful_shutdown=int(grace_seconds), **options)
        )
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Refuses new requests, and waits for the running ones."""
        self._server.should_exit = True
        self._thread.join()
