"""The HTTP listeners. Beyond loopback, they serve only TLS or the configured proxies."""

import ipaddress
import socket
import ssl
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from floorflow_common.errors import InputError
from floorflow_common.filesystem import advertise_number, write_private_file
from floorflow_common.keys import SECRET_KEY_FILE_NAME
from floorflow_hub.core.settings import HubSettings

from .client import ADDRESSES_FILE_NAME, ServerAddresses
from .errors import build_error_response
from .tls import ServerCertificate

LOOPBACK_ADDRESS = "127.0.0.1"
MAX_CONNECTION_COUNT = 300


class _ConnectionLimitedSocket(socket.socket):
    """A listening socket that shuts down its oldest connection beyond `MAX_CONNECTION_COUNT`.

    Idle unauthenticated clients could otherwise exhaust the descriptors for nodes and files.
    """

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._connections: list[socket.socket] = []
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def accept(self) -> tuple[socket.socket, Any]:
        """Accept a connection, and evict the oldest open one if there are too many."""
        connection, address = super().accept()
        self._connections = [
            peer for peer in (*self._connections, connection) if peer.fileno() >= 0
        ]
        if len(self._connections) > MAX_CONNECTION_COUNT:
            with suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        return connection, address


class WebServer:
    """The certificate and the published addresses of the running listeners."""

    def __init__(
        self, certificate: ServerCertificate | None, addresses: ServerAddresses, path: Path
    ) -> None:
        self._certificate = certificate
        self._addresses = addresses
        self._addresses_path = path
        self._publish_addresses()

    def refresh_certificate(self) -> str | None:
        """Start using a renewed certificate, if there is one. Return any problem with it."""
        if not self._certificate:
            return None
        problem = self._certificate.refresh()
        if self._certificate.fingerprint != self._addresses.fingerprint:
            self._addresses.fingerprint = self._certificate.fingerprint
            self._publish_addresses()
        return problem

    def close(self) -> None:
        with suppress(OSError):
            self._addresses_path.unlink()

    def _publish_addresses(self) -> None:
        """Write web.json, if the disk allows. Commands find the loopback port without it."""
        with suppress(OSError):
            write_private_file(self._addresses_path, msgspec.json.encode(self._addresses))


@contextmanager
def start_web_server(
    app: ASGIApp, settings: HubSettings, config_directory: Path
) -> Iterator[WebServer]:
    """Serve `app` in background threads, and publish the addresses in web.json meanwhile.

    Commands always get a loopback port without TLS, so a bad certificate cannot lock them out.
    """
    certificate = ServerCertificate(settings, config_directory) if settings.is_tls_enabled else None
    tls_context = certificate.listener_context if certificate else None
    data_directory = config_directory / settings.data
    public_app = _restrict_to_proxies(app, settings.proxies) if settings.proxies else app
    with ExitStack() as stack:
        port = loopback_port = stack.enter_context(
            _start_listener(public_app, settings.web_host, settings.web_port, tls_context)
        )
        if certificate or settings.proxies or settings.web_host != LOOPBACK_ADDRESS:
            loopback_port = stack.enter_context(_start_listener(app, LOOPBACK_ADDRESS, 0))
        addresses = ServerAddresses(
            loopback_port,
            url=None if settings.proxies else settings.build_url(port),
            fingerprint=certificate.fingerprint if certificate else None,
        )
        server = WebServer(certificate, addresses, data_directory / ADDRESSES_FILE_NAME)
        stack.callback(server.close)
        stack.enter_context(advertise_number(data_directory / SECRET_KEY_FILE_NAME, loopback_port))
        yield server


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Bind the web port. Raise InputError if it cannot be used."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(f"web port {port} cannot be used ({error}); choose another") from None


def _restrict_to_proxies(app: ASGIApp, proxies: Collection[str]) -> ASGIApp:
    """Wrap `app` to trust the X-Forwarded headers of `proxies`, and reject all other clients."""
    trusted_addresses = [str(ipaddress.ip_address(proxy)) for proxy in proxies]
    proxied_app: Any = ProxyHeadersMiddleware(app, trusted_addresses)  # type: ignore[arg-type]

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_trusted = scope["client"][0] in trusted_addresses
        handler = proxied_app if is_trusted else build_error_response(403, "use the site's proxy")
        await handler(scope, receive, send)

    return dispatch_request


@contextmanager
def _start_listener(
    app: ASGIApp, host: str, port: int, tls_context: ssl.SSLContext | None = None
) -> Iterator[int]:
    """Run uvicorn in a thread, and yield its port, which the system assigns if `port` is 0."""
    listener = _ConnectionLimitedSocket(create_listening_socket(host, port))
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # It would contain login links.
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        ws="none",
        loop="asyncio",  # Other event loops do not call the socket's `accept` method.
        backlog=128,
        timeout_graceful_shutdown=2,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
