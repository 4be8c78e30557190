"""A loopback TCP proxy that simulates network partitions by discarding data."""

import select
import socket
import threading
from contextlib import suppress


class TcpProxy:
    """Forwards connections from `port` to `target_port`, with one thread per connection.

    `drop_upstream` discards data from the client, and `drop_downstream` data from the server.
    The latter alone loses the receipts for frames that the hub has stored.
    """

    def __init__(self, target_port: int) -> None:
        self._target_address = "127.0.0.1", target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.drop_upstream = self.drop_downstream = False
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def restore_link(self) -> None:
        """Stop discarding data. A stream that has already lost data does not resume."""
        self.drop_upstream = self.drop_downstream = False

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self) -> None:
        """Start a relay thread for each connection, until the listener is closed."""
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._relay_connection, args=[self._listener.accept()[0]], daemon=True
                ).start()

    def _relay_connection(self, client: socket.socket) -> None:
        """Copy data between `client` and a new connection to the target, until either closes."""
        with suppress(OSError), client, socket.create_connection(self._target_address) as server:
            for endpoint in (client, server):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            has_dropped = {client: False, server: False}  # TCP delivers nothing after a gap.
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    has_dropped[source] |= (
                        self.drop_upstream if source is client else self.drop_downstream
                    )
                    if not has_dropped[source]:
                        (server if source is client else client).sendall(data)
