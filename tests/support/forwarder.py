"""One loopback address that can be pointed at another port, as a DNS name or a load balancer can."""

import select
import socket
import socketserver
import threading
import time
from contextlib import suppress


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            other = {self.request: upstream, upstream: self.request}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[source].sendall(data)
                time.sleep(len(data) / self.server.bytes_per_second)


class Forwarder(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target, bytes_per_second=float("inf")):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.port, self.bytes_per_second = target, self.server_address[1], bytes_per_second
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
