"""The programs that a hub talks to: an HTTP client, a node, an MQTT broker, a webhook receiver."""

import http.client
import json
import re
import socketserver
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlencode

import msgspec
import zmq
from zmq.utils import z85

from released.harness import TIMEOUT_SECONDS


class HttpClient:
    def __init__(self, port, **headers):
        self._port = port
        self._headers = headers

    def send_request(self, method, path, body=None, **query):
        """Return the response, with its body in `content`."""
        headers = dict(self._headers)
        if isinstance(body, dict):
            body, headers["Content-Type"] = json.dumps(body), "application/json"
        elif isinstance(body, str):
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        elif body:
            headers["Content-Type"] = "application/octet-stream"
        connection = http.client.HTTPConnection("127.0.0.1", self._port, TIMEOUT_SECONDS)
        with closing(connection):
            connection.request(method, f"{path}?{urlencode(query)}".rstrip("?"), body, headers)
            response = connection.getresponse()
            response.content = response.read()
        return response

    def call_api(self, method, path, body=None, **query):
        """Return the body of a successful response, decoded if it is JSON."""
        response = self.send_request(method, f"/api/v1{path}", body, **query)
        assert response.status < 300, f"{method} {path}: {response.status} {response.content}"
        is_json = "json" in response.headers.get("Content-Type", "")
        return json.loads(response.content) if is_json and response.content else response.content

    def get(self, path, **query):
        return self.call_api("GET", path, **query)

    def log_in(self, name, password):
        """Return a new client that has the session cookie and CSRF token of user `name`."""
        form = urlencode({"name": name, "password": password})
        response = HttpClient(self._port).send_request("POST", "/login", form)
        assert response.status == 303, f"the login of {name} gave status {response.status}"
        headers = {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
        page = HttpClient(self._port, **headers).send_request("GET", "/").content.decode()
        headers["X-CSRF-Token"] = re.search(r'data-csrf="(\w+)"', page)[1]
        return HttpClient(self._port, **headers)


@contextmanager
def connect_node(address, hub_key, secret_key):
    """Yield a function that sends one message to the hub and returns the decoded reply."""

    def send_message(payload):
        socket.send(payload)
        return msgspec.msgpack.decode(socket.recv())

    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.rcvtimeo = 1000 * TIMEOUT_SECONDS
        socket.curve_serverkey = z85.encode(hub_key)
        socket.curve_secretkey = z85.encode(secret_key)
        socket.curve_publickey = zmq.curve_public(z85.encode(secret_key))
        socket.connect(address)
        yield send_message


class WebhookHandler(BaseHTTPRequestHandler):
    """Record (headers, body) for each POST."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.messages.append((self.headers, body))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class MqttHandler(socketserver.StreamRequestHandler):
    """Accept an MQTT 3.1.1 client, and record (topic, payload) for each PUBLISH packet."""

    CONNECT, PUBLISH, PINGREQ = 1, 3, 12

    def handle(self):
        while header := self.rfile.read(1):
            packet_type, qos = header[0] >> 4, header[0] >> 1 & 3
            body = self.rfile.read(self._read_length())
            if packet_type == self.CONNECT:
                self.wfile.write(b"\x20\x02\x00\x00")  # CONNACK
            elif packet_type == self.PINGREQ:
                self.wfile.write(b"\xd0\x00")  # PINGRESP
            elif packet_type == self.PUBLISH:
                topic_end = 2 + int.from_bytes(body[:2])
                payload_start = topic_end + (2 if qos else 0)
                self.server.messages.append((body[2:topic_end].decode(), body[payload_start:]))
                if qos:
                    self.wfile.write(b"\x40\x02" + body[topic_end:payload_start])  # PUBACK

    def _read_length(self):
        byte = self.rfile.read(1)[0]
        return byte if byte < 128 else byte - 128 + 128 * self._read_length()


@contextmanager
def start_server(handler):
    """Yield a loopback server with the attributes `port` and `messages`."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        server.port = server.server_address[1]
        server.messages = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
