"""Load generators for a hub: simulated nodes, and simulated dashboard clients."""

import heapq
import http.client
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

from floorflow_common import keys, protocol
from floorflow_edge.service.main_loop import BATCH_INTERVAL_SECONDS
from floorflow_edge.service.spool import Spool
from floorflow_edge.service.uplink import Uplink
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.web import client
from floorflow_sim.scenarios import lanes

FPS = 15
PHASE_COUNT = 5  # Cameras are not synchronized, so each exposes at one of this many phases.
POLL_INTERVAL_SECONDS = 0.5  # Of a dashboard client.


class LaneFrameSource:
    """The frames of many single-camera nodes in the `lanes` scenario. Their clocks read UTC."""

    def __init__(self, node_count: int, start_time: float, walkers_per_lane: int = 1) -> None:
        """A frame has about ten people for each of `walkers_per_lane`."""
        self._packed_detections = [
            lanes.simulate_packed_detections(
                tick / FPS / PHASE_COUNT, walkers_per_lane=walkers_per_lane
            )
            for tick in range(lanes.CYCLE_SECONDS * FPS * PHASE_COUNT)
        ]
        self._next_frame_numbers = [int(start_time * FPS)] * node_count

    def generate_batch(self, node_index: int, now: float) -> protocol.FrameBatch:
        """Return the node's frames since its previous batch, and advance its frame counter."""
        phase = node_index % PHASE_COUNT
        frame_numbers = range(
            self._next_frame_numbers[node_index], int(now * FPS - phase / PHASE_COUNT) + 1
        )
        self._next_frame_numbers[node_index] += len(frame_numbers)
        ticks = {number: number * PHASE_COUNT + phase for number in frame_numbers}
        frames = [
            protocol.DetectionFrame(
                number,
                tick / FPS / PHASE_COUNT,
                self._packed_detections[tick % len(self._packed_detections)],
            )
            for number, tick in ticks.items()
        ]
        return protocol.FrameBatch("boot", "c", lanes.PACKED_VISIBILITY_MASK, None, frames)


class NodeLoadGenerator:
    """Many nodes in one process, each with its own key, spool, socket and uplink.

    They send the detections of the `lanes` scenario, and their monotonic clocks read UTC.
    """

    def __init__(self, settings: SiteSettings, directory: Path, backlog_seconds: float = 0) -> None:
        """Open each node's spool under `directory`, filled with `backlog_seconds` of frames."""
        hub_key = keys.load_public_key(directory / settings.hub.data)
        start_time = time.time()
        self._source = LaneFrameSource(len(settings.node), start_time - backlog_seconds)
        self.spools = [
            Spool(directory / node.name / "spool.db", 86400, start_time) for node in settings.node
        ]
        for i, spool in enumerate(self.spools):
            for step in range(int(backlog_seconds / BATCH_INTERVAL_SECONDS)):
                batch_time = start_time - backlog_seconds + (step + 1) * BATCH_INTERVAL_SECONDS
                spool.append_batches([self._source.generate_batch(i, batch_time)], start_time - 10)
            spool.flush_and_expire(start_time)
        self._uplinks = [
            Uplink(
                settings.hub.listen,
                hub_key,
                keys.load_secret_key(directory / node.name),
                "boot",
                spool,
                ["c"],
            )
            for node, spool in zip(settings.node, self.spools, strict=True)
        ]
        now = time.time()
        # A min-heap of (time of the next batch, node index), staggered over one interval.
        self._schedule = [
            (now + BATCH_INTERVAL_SECONDS * i / len(settings.node), i)
            for i in range(len(settings.node))
        ]
        self._pending_nodes: set[int] = set()

    def run_iteration(self) -> None:
        """Send the batches that are due, poll the nodes with undelivered data, and sleep 4 ms."""
        while self._schedule[0][0] <= (now := time.time()):
            due_time, i = self._schedule[0]
            heapq.heapreplace(self._schedule, (max(due_time + BATCH_INTERVAL_SECONDS, now), i))
            self._uplinks[i].enqueue_batches([self._source.generate_batch(i, now)], now)
            self.spools[i].flush_and_expire(now)
            self._pending_nodes.add(i)
            self._uplinks[i].process_events(now)
        for i in list(self._pending_nodes):
            self._uplinks[i].process_events(time.time())
            if self.spools[i].is_empty():
                self._pending_nodes.remove(i)
        time.sleep(0.004)

    def close(self) -> None:
        for uplink, spool in zip(self._uplinks, self.spools, strict=True):
            uplink.close()
            spool.close()


@contextmanager
def run_dashboard_clients(
    data_directory: Path, settings: SiteSettings, client_count: int
) -> Iterator[list[float]]:
    """Run threads that make the requests of the dashboard's first page, until the context exits.

    Yields a list to which they append each request's latency in seconds.
    """
    token_request = {"name": f"screens {time.time()}", "points": True}
    token = client.call_api(data_directory, "POST", "/access/token", token_request)["token"]
    port = client.read_server_addresses(data_directory).own_port
    stop_event = threading.Event()
    latencies: list[float] = []

    def run_client(client_index: int) -> None:
        """Poll the API over one connection until `stop_event` is set."""
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            poll_index = 7 * client_index  # Staggers the clients' infrequent requests.
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                poll_index += 1
                for path in _generate_request_paths(poll_index, settings):
                    start_time = time.perf_counter()
                    connection.request(
                        "GET", f"/api/v1{path}", None, {"Authorization": f"Bearer {token}"}
                    )
                    response = connection.getresponse()
                    assert (response.status, bool(response.read())) == (200, True), (
                        f"GET {path}: expected status 200 with a body, got status {response.status}"
                    )
                    latencies.append(time.perf_counter() - start_time)

    with ThreadPoolExecutor(max(client_count, 1)) as pool:
        futures = [pool.submit(run_client, i) for i in range(client_count)]
        try:
            yield latencies
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def _generate_request_paths(poll_index: int, settings: SiteSettings) -> Iterator[str]:
    """Yield the API paths that the dashboard requests in one poll."""
    now = int(time.time())
    yield "/points"
    if poll_index % 2 == 0:
        yield "/now"
    if poll_index % 30 == 0:
        yield "/cameras"
    if poll_index % max(30, round(settings.period / POLL_INTERVAL_SECONDS)) == 0:
        for area in settings.area_names[:16]:
            yield "/map?" + urlencode({"area": area, "start": now - 1200, "end": now})
    if poll_index % 40 == 0:
        yield "/site"
    if poll_index % 120 == 0:
        for start in (now - 86400, now - 2 * 86400):
            day_query = {"start": start, "end": start + 86400, "resolution": "hour"}
            yield "/figures/queues?" + urlencode({"name": settings.queue[0].name, **day_query})
