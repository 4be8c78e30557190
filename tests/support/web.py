"""A hub on its own thread, HTTP clients for it, and a webhook receiver."""

import http.client
import json
import queue
import re
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import HubSettings
from floorflow_hub.web import client
from floorflow_hub.web.auth.credentials import load_web_key
from support.commands import wait_until

LOOPBACK_HUB_SETTINGS = HubSettings("tcp://127.0.0.1:*", web_port=0)
TEST_PASSWORD = "correct horse battery"


@contextmanager
def run_hub_in_thread(settings, directory, **options):
    """Yield a hub whose main loop runs on another thread. `options` go to `open_hub`."""
    results = queue.SimpleQueue()
    stop_event = threading.Event()

    def run_main_loop():
        """Put the hub in `results`, and after it any exception."""
        try:
            with open_hub(settings, directory, **options) as hub:
                results.put(hub)
                while not stop_event.is_set():
                    hub.run_iteration()
        except Exception as error:
            results.put(error)

    thread = threading.Thread(target=run_main_loop)
    thread.start()
    try:
        if isinstance(hub := results.get(), Exception):
            raise hub
        yield hub
    finally:
        stop_event.set()
        thread.join()
    if not results.empty():
        raise results.get()


def start_call(function, *arguments):
    """Call `function` on a daemon thread, and return the future of its result."""
    future = Future()

    def run_call():
        """Store the call's result or exception."""
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_call, daemon=True).start()
    return future


def serve_call(hub, function, *arguments):
    """Return the result of a call that needs the hub's main loop, which this thread runs."""
    future = start_call(function, *arguments)
    wait_until(future.done, f"{function.__name__} to return", on_poll=hub.run_iteration)
    return future.result()


@dataclass
class RecordedResponse:
    """An HTTP message that has been read in full."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class ApiClient:
    """A client of the hub that runs in `data_directory`, with one connection per request."""

    def __init__(self, data_directory, token=None, connection_factory=None):
        self.data_directory = data_directory
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        port = client.read_server_addresses(data_directory).own_port
        self._connect = connection_factory or (
            lambda: http.client.HTTPConnection("127.0.0.1", port)
        )

    @classmethod
    def from_admin_key(cls, data_directory):
        """Return a client with the key that the commands use."""
        return cls(data_directory, load_web_key(data_directory))

    def send_request(self, method, path, body=None, headers=None, **query):
        """Return the response, whatever its status. `body` is bytes or is encoded as JSON."""
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        url = f"{path}?{urlencode(query)}" if query else path
        with closing(self._connect()) as connection:
            connection.request(method, url, content, self.headers | (headers or {}))
            response = connection.getresponse()
            return RecordedResponse(response.status, response.headers, response.read())

    def call_api(self, method, path, body=None, **query):
        """Assert that an API request succeeds, and return its parsed body."""
        response = self.send_request(method, f"/api/v1{path}", body, **query)
        assert response.status < 300, response.body
        return response.json if response.body else None

    def get_json(self, path, **query):
        """GET an API path, and return its parsed body."""
        return self.call_api("GET", path, **query)

    def call_failing_api(self, method, path, body=None, expected_status=400, **query):
        """Assert that an API request fails with `expected_status`, and return its message."""
        response = self.send_request(method, f"/api/v1{path}", body, **query)
        assert response.status == expected_status, response.body
        return response.json["error"]

    def log_in(self, name, password=TEST_PASSWORD, **headers):
        """Submit the login form. On success, keep the session cookie and the CSRF token."""
        form = urlencode({"name": name, "password": password}).encode()
        return self._keep_session(self.send_request("POST", "/login", form, headers))

    def open_link(self, link_token):
        """Open a login link. On success, keep the session cookie and the CSRF token."""
        return self._keep_session(self.send_request("GET", "/login", key=link_token))

    def _keep_session(self, response):
        if response.status == 303:
            self.headers["Cookie"] = response.headers["set-cookie"].partition(";")[0]
            page = self.send_request("GET", "/").body.decode()
            self.headers["X-CSRF-Token"] = re.search(r'data-csrf="(\w+)"', page)[1]
        return response

    def create_user_client(self, name, **permissions):
        """Create a user, and return a client that is logged in as that user."""
        self.call_api(
            "POST", "/access/user", {"name": name, "password": TEST_PASSWORD, **permissions}
        )
        user = ApiClient(self.data_directory)
        assert user.log_in(name).status == 303
        return user


class SteppingAdminClient(ApiClient):
    """An admin client that runs the hub's main loop during each request."""

    def __init__(self, hub):
        super().__init__(hub.data_directory, load_web_key(hub.data_directory))
        self._hub = hub

    def send_request(self, *arguments, **options):
        send_request = super().send_request
        return serve_call(self._hub, lambda: send_request(*arguments, **options))


@contextmanager
def run_webhook_receiver():
    """Yield a server that appends each POST to its `posts`, and responds with its `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            status = server.status
            server.posts.append(RecordedResponse(status, self.headers, body))
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status = 204
        server.posts = []
        server.url = f"http://127.0.0.1:{server.server_port}/in"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
