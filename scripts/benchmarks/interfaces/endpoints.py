"""The latency of every HTTP endpoint, and the peak memory of the hub's process during it."""

import http.client
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
import numpy as np
import peers

from floorflow_common.filesystem import STAGING_PREFIX
from floorflow_hub.cli.analyze import AnalysisJob, analyze_files
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY, format_iso_timestamp
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.storage.database import DATABASE_FILE_NAME
from floorflow_hub.storage.queries.definitions import TABLE_DEFINITIONS
from floorflow_hub.web import client
from floorflow_hub.web.auth.credentials import load_web_key
from floorflow_sim.harness import checkpoint_history

from .measure import (
    REPEAT_COUNT,
    BenchmarkResult,
    measure_median_seconds,
    read_peak_megabytes,
    reset_peak_memory,
)
from .recordings import START_TIMESTAMP, simulate_recording, write_recording

API_PREFIX = "/api/v1"
PASSWORD = "a long enough password"
PARAMETERLESS_PATHS = (
    *("now", "points", "alerts", "health", "configurations", "routes", "site", "plan", "cameras"),
    *("calibration", "tallies", "setup/feeds", "access", "audit", "openapi.json"),
)
SQUARE_OUTLINE = [[4, 4], [8, 4], [8, 8], [4, 8]]


class RequestTimer:
    """Sends requests to a running hub, and records each one's duration and peak memory."""

    def __init__(self, data_directory: Path, hub_pid: int) -> None:
        self._data_directory = data_directory
        self._hub_pid = hub_pid
        self._port = client.read_server_addresses(data_directory).own_port
        self._admin_headers = {"Authorization": f"Bearer {load_web_key(data_directory)}"}
        self._samples = defaultdict[str, list[tuple[float, float]]](list)

    def time_request(
        self,
        request_line: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        variant: str = "",
    ) -> tuple[http.client.HTTPMessage, bytes]:
        """Time `request_line`, such as "GET /login", and return the response's headers and body.

        Samples are grouped by method, path and `variant`. An error response ends the program.
        """
        content = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        method, target = request_line.split()
        reset_peak_memory(self._hub_pid)
        start_time = time.perf_counter()
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, 120)) as connection:
            connection.request(method, target, content, headers or self._admin_headers)
            response = connection.getresponse()
            response_body = response.read()
            seconds = time.perf_counter() - start_time
        if response.status >= http.HTTPStatus.BAD_REQUEST:
            sys.exit(f"{request_line} failed: {response_body!r}")
        endpoint = f"`{request_line.partition('?')[0].replace(API_PREFIX, '')}`"
        name = f"{endpoint}, {variant}" if variant else endpoint
        self._samples[name].append((seconds, read_peak_megabytes(self._hub_pid)))
        return response.headers, response_body

    def summarize_timings(self) -> Iterator[BenchmarkResult]:
        """Yield the median duration and the maximum memory of each group of samples."""
        for name, samples in self._samples.items():
            seconds, megabytes = np.transpose(samples)
            yield BenchmarkResult(name, float(np.median(seconds)), megabytes.max())

    def check_endpoint_coverage(self, methods: set[str]) -> None:
        """End the program if a documented operation with one of `methods` has no sample."""
        document = client.call_api(self._data_directory, "GET", "/openapi.json")
        for path, operations in document["paths"].items():
            for method in methods & set(map(str.upper, operations)):
                prefix = f"`{method} {path.removeprefix(API_PREFIX).replace('{table}', 'counts')}`"
                if not any(name.startswith(prefix) for name in self._samples):
                    sys.exit(f"{prefix} was not timed; add a request for it to {__file__}")


def benchmark_read_endpoints(
    data_directory: Path, settings: SiteSettings, day_count: int, hub_pid: int
) -> Iterator[BenchmarkResult]:
    """Time every GET endpoint, with a time range of the last `day_count` days."""
    timer = RequestTimer(data_directory, hub_pid)
    now = int(time.time())
    time_range = urlencode({"start": now - day_count * SECONDS_PER_DAY, "end": now})
    cases = [(f"/{path}", "") for path in ("healthz", "login", "metrics", "report")]
    cases += [(f"{API_PREFIX}/{path}", "") for path in PARAMETERLESS_PATHS]
    cases += [(f"{API_PREFIX}/{path}?{time_range}", "") for path in ("calendar", "map", "events")]
    for table in TABLE_DEFINITIONS:
        for resolution in ("period",) if table == "periods" else ("period", "hour", "day", "total"):
            query = f"{time_range}&resolution={resolution}"
            cases.append((f"{API_PREFIX}/figures/{table}?{query}", f"by {resolution}"))
    for resolution, file_format in (("hour", "csv"), ("period", "csv"), ("period", "parquet")):
        query = f"{time_range}&resolution={resolution}&format={file_format}"
        cases.append((f"{API_PREFIX}/export/counts?{query}", f"by {resolution}, {file_format}"))
    for target, variant in cases * REPEAT_COUNT:
        timer.time_request(f"GET {target}", variant=variant)
    timer.check_endpoint_coverage({"GET"})
    database_path = str(data_directory / DATABASE_FILE_NAME)
    pandas_seconds = measure_median_seconds(
        lambda: peers.compute_pandas_daily_counts(database_path, settings.timezone)
    )
    for result in timer.summarize_timings():
        has_peer = "counts`, by day" in result.name
        yield result._replace(peer_timing=("pandas", pandas_seconds) if has_peer else None)


def benchmark_write_endpoints(
    data_directory: Path, settings: SiteSettings, hub_pid: int
) -> Iterator[BenchmarkResult]:
    """Time every POST, PUT and DELETE endpoint.

    Each round deletes the entries that it adds, and also one of the site's nodes.
    """
    timer = RequestTimer(data_directory, hub_pid)
    staging_directory = data_directory / f"{STAGING_PREFIX}benchmark"
    input_path = write_recording(simulate_recording(3_000_000), "Parquet", data_directory.parent)
    analyze_files(AnalysisJob([input_path], ParseOptions()), staging_directory, settings)
    with _run_webhook_receiver() as receiver_port:
        for round_index in range(REPEAT_COUNT):
            for request_line, body in _generate_writes(settings, round_index, receiver_port):
                timer.time_request(request_line.replace(" ", f" {API_PREFIX}"), body)
            import_request = {
                "folder": staging_directory.name,
                "start": START_TIMESTAMP + round_index * SECONDS_PER_DAY // REPEAT_COUNT,
                "end": START_TIMESTAMP + (round_index + 1) * SECONDS_PER_DAY // REPEAT_COUNT,
            }
            timer.time_request(f"POST {API_PREFIX}/imports", import_request)
            _time_user_requests(timer)
    timer.check_endpoint_coverage({"POST", "PUT", "DELETE"})
    yield from timer.summarize_timings()


def _generate_writes(
    settings: SiteSettings, round_index: int, receiver_port: int
) -> Iterator[tuple[str, object]]:
    """Yield the request line, without `API_PREFIX`, and the body of each write in one round."""
    entries: dict[str, dict[str, Any]] = {
        **{table: {"outline": SQUARE_OUTLINE} for table in ("area", "zone", "mask")},
        "line": {"ends": SQUARE_OUTLINE[:2]},
        "queue": {"outline": SQUARE_OUTLINE, "exit": SQUARE_OUTLINE[:2]},
        "alert": {"place": settings.zone[0].name, "people": 9},
        "webhook": {"url": f"http://127.0.0.1:{receiver_port}/", "secret": "s" * 32},
    }
    for table, entry in entries.items():
        for method in ("POST", "PUT"):
            yield f"{method} /setup/{table}", {"name": "new", **entry}
        if table == "webhook":
            yield "POST /setup/webhook/test?name=new", None
        yield f"DELETE /setup/{table}?name=new", None
    yield "PUT /setup/mqtt", {"host": "127.0.0.1", "port": receiver_port}
    yield "DELETE /setup/mqtt", None
    yield "PUT /setup/site", {"name": f"Round {round_index}", "timezone": settings.timezone}
    yield "PUT /plan", checkpoint_history.render_plan_png()
    yield "PUT /plan/frame", checkpoint_history.PLAN_FRAME
    yield "POST /edits", {"type": "rename", "number": 1, "name": f"Round {round_index}"}
    start, end = (
        format_iso_timestamp(START_TIMESTAMP + hour * 3600, settings.tzinfo) for hour in (0, 1)
    )
    yield "POST /tallies", {"line": "exit", "start": start, "end": end, "inward": 9, "outward": 0}
    yield "DELETE /tallies?id=1", None
    node = settings.node[round_index]
    yield "POST /setup/invitation", {"node": f"spare {round_index}"}
    yield f"PUT /setup/camera?node={node.name}", node.camera[0]
    yield "PUT /setup/aiming", {"camera": f"{node.name}/c", "on": False}
    yield "POST /calibration", {"seconds": 60}
    yield "DELETE /calibration", None
    yield f"DELETE /setup/node?name={node.name}", None
    yield "POST /access/token", {"name": "new"}
    yield "DELETE /access/token?name=new", None
    yield "POST /audit/export", {"detail": "counts"}


def _time_user_requests(timer: RequestTimer) -> None:
    """Add a user, time the requests that need a session, and delete the user."""
    credentials = {"name": "new", "password": PASSWORD}
    timer.time_request(f"POST {API_PREFIX}/access/user", credentials)
    timer.time_request(f"PUT {API_PREFIX}/access/user", {"name": "new", "points": True})
    for request_line, body in (
        (f"POST {API_PREFIX}/access/logout", None),
        (f"PUT {API_PREFIX}/access/password", {"current": PASSWORD, "password": PASSWORD}),
    ):
        login_headers, _ = timer.time_request("POST /login", urlencode(credentials).encode())
        headers = {"Cookie": login_headers["set-cookie"].partition(";")[0]}
        _, page = timer.time_request("GET /", None, headers)
        (csrf_token,) = re.findall(r'data-csrf="(\w+)"', page.decode())
        timer.time_request(request_line, body, headers | {"X-CSRF-Token": csrf_token})
    timer.time_request(f"DELETE {API_PREFIX}/access/user?name=new")


@contextmanager
def _run_webhook_receiver() -> Iterator[int]:
    """Run a loopback HTTP server that accepts every POST, and yield its port."""

    class WebhookHandler(BaseHTTPRequestHandler):
        timeout = 0.2  # The hub also connects to this port as to an MQTT broker.

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()
