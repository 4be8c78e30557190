"""Every route and feed of a hub, read as a viewer after one person has crossed an empty floor.

Two hubs get the same frames, except for that person's route, dwell and wait. Whatever differs
between them describes the person, so a new route that leaks fails without being listed here.
"""

import json
import re
from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace

from floorflow_common import protocol
from floorflow_hub.core.settings import MqttSettings, QueueRegion, Region, WebhookSettings
from floorflow_hub.outputs.report.analysis import analyze_area, replace_report
from floorflow_hub.patterns.findings import STATUS_QUIET, STATUS_RARE, STATUS_REGULAR
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.patterns import save_pattern_results
from floorflow_hub.storage.queries.map_disclosure import WITHHELD_SUMMARY
from floorflow_hub.storage.series import Series
from floorflow_hub.web.app import ROUTER_MODULES
from floorflow_sim.harness.lane_site import build_lane_settings, build_rectangle
from floorflow_sim.harness.processes import find_free_port
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.scenarios import lanes
from support.commands import wait_until
from support.lanes import deliver_batches, finalize_pending_periods, open_simulated_hub
from support.mqtt import run_broker, subscribe_to_all_topics
from support.web import ApiClient, run_webhook_receiver, serve_call

START = 1_700_002_800  # A whole hour.
PERIOD_SECONDS = 60
WALK_PERIOD, PERIOD_COUNT = 2, 4
END = START + PERIOD_COUNT * PERIOD_SECONDS
WALK_START = START + WALK_PERIOD * PERIOD_SECONDS
WALK_RANGE = {"start": WALK_START, "end": WALK_START + PERIOD_SECONDS}
FPS = 5
# Every range of whole periods, so that any difference between two of them is compared too.
TIME_RANGES = [
    {"start": start, "end": end}
    for start, end in product(range(START, END + 1, PERIOD_SECONDS), repeat=2)
    if start <= WALK_START < end
]
# These describe the hub or the caller's session. They differ between any two hubs.
VOLATILE_KEYS = {"disk", "last_backup", "last_analysis", "id", "hub_key", "key", "listen"}
VOLATILE_TEXT = r'data-csrf="\w+"|floorflow_(disk_free|last_backup|last_analysis)\w+ \S+'


def build_frames(lane_y, stop_seconds):
    """Return six people who cross in the first period, and later one who stops on the way."""
    frames = []
    for sequence in range(START * FPS, (END + 1) * FPS):
        seconds = sequence / FPS - START
        positions = [(seconds - 8 * i - 1, 2.2) for i in range(6)]
        walked_seconds = seconds - WALK_PERIOD * PERIOD_SECONDS - 2
        positions.append((walked_seconds - np.clip(walked_seconds - 3, 0, stop_seconds), lane_y))
        visible = np.reshape([(x - 3, y - 3) for x, y in positions if 0 < x < 6], (-1, 2))
        frames.append(
            protocol.DetectionFrame(sequence, sequence / FPS, protocol.pack_positions(visible))
        )
    return frames


class RareWalkAnalyzer(PatternAnalyzer):
    """Gives the walk's period a fixed status, since four periods are too few to find one."""

    status = STATUS_RARE

    def _fit_model(self, history, *arguments):
        model = super()._fit_model(history, *arguments)
        is_regular = self.status == STATUS_REGULAR
        model.findings.status[:] = [STATUS_REGULAR, STATUS_QUIET, self.status, STATUS_QUIET]
        model.findings.labels[:] = [1, 0, 2 if is_regular else 0, 0]
        model.findings.irregularity[:] = 1
        return model


def analyze_history(hub, status):
    """Store an analysis in which the walk's period has `status`, and write the report."""
    analyzer = RareWalkAnalyzer(hub.pipeline.settings)
    analyzer.status = status
    settings = hub.pipeline.settings
    (series,) = Series.list_active(hub.pipeline.database, settings)
    area = analyze_area(series, settings, analyzer, history_days=1)
    replace_report(hub.data_directory, settings, [area], {})
    save_pattern_results(series, area.results)
    hub.site_monitor.reload_stored_metrics()


def list_requests(openapi):
    """Return every GET route, with every table and format, and every time range if it takes one."""
    routes = [route for module in ROUTER_MODULES for route in module.router.routes]
    requests = []
    for path in sorted({route.path for route in routes if "GET" in route.methods}):
        parameters = openapi["paths"].get(path, {}).get("get", {}).get("parameters", [])
        names = {parameter["name"] for parameter in parameters}
        choices = {p["name"]: p["schema"]["enum"] for p in parameters if p["in"] == "path"}
        queries = TIME_RANGES if "start" in names else [{}]
        if "resolution" in names:
            queries = [query | {"resolution": "total"} for query in queries]
            queries += [{"resolution": resolution} for resolution in ("period", "hour")]
        for values, query in product(product(*choices.values()), queries):
            requests.append((path.format(**dict(zip(choices, values, strict=True))), query))
    return requests


def normalize_body(body):
    """Return a response or message without the values that differ between any two hubs."""
    text = body.decode(errors="replace")
    try:
        return json.loads(
            text, object_hook=lambda value: {k: value[k] for k in value.keys() - VOLATILE_KEYS}
        )
    except ValueError:
        return re.sub(VOLATILE_TEXT, "", text)


def open_walked_hub(stack, directory, lane_y, stop_seconds, **feeds):
    """Return a hub that has stored the periods of `build_frames`."""
    outline = build_rectangle(1.5, 4.5, 0.5, 5.5)
    settings = replace(
        build_lane_settings(directory.parent, 1, PERIOD_SECONDS),
        zone=(Region("counter", outline),),
        queue=(QueueRegion("desk", outline, outline[1:3]),),
        **feeds,
    )
    hub = stack.enter_context(open_simulated_hub(settings, directory, SimulatedClock(END + 1)))
    frames = build_frames(lane_y, stop_seconds)
    deliver_batches(
        hub, "n0", [protocol.FrameBatch("boot", "c", lanes.PACKED_VISIBILITY_MASK, None, frames)]
    )
    finalize_pending_periods(hub)
    return hub


def read_routes(client, requests):
    """Return the normalized response to each of `requests`, by its path and query."""
    responses = {}
    for path, query in requests:
        response = client.send_request("GET", path, **query)
        assert response.status < 500, (path, response.body)
        responses[f"{path} {query}"] = normalize_body(response.body)
    return responses


def read_hub(directory, mosquitto, lane_y, stop_seconds):
    """Return all that a viewer and the feeds get, and some of what live points permit."""
    directory.mkdir()
    port = find_free_port()
    with ExitStack() as stack:
        receiver = stack.enter_context(run_webhook_receiver())
        stack.enter_context(run_broker(mosquitto, directory, port))
        payloads, _ = stack.enter_context(subscribe_to_all_topics(port))
        hub = open_walked_hub(
            stack,
            directory,
            lane_y,
            stop_seconds,
            mqtt=MqttSettings("127.0.0.1", port, topic="ff", discovery=False),
            webhook=(WebhookSettings("hook", receiver.url, "a secret for this test"),),
        )
        admin = ApiClient.from_admin_key(hub.data_directory)
        viewer = serve_call(hub, admin.create_user_client, "viewer")
        requests = list_requests(serve_call(hub, admin.get_json, "/openapi.json"))
        pattern_requests = [("/api/v1/configurations", {}), ("/report", {})]
        analyze_history(hub, STATUS_REGULAR)
        pattern_responses = serve_call(hub, read_routes, viewer, pattern_requests)
        analyze_history(hub, STATUS_RARE)

        def is_published():
            has_outbox = any(hub.site_monitor.publisher.webhooks.iter_pending_messages())
            return receiver.posts and not has_outbox and b"Rare" in payloads.get("ff/alerts", b"")

        def run_update():
            hub.clock.advance_time(1)
            hub.clock.utc_time -= 1  # The UTC time stays equal in both hubs.
            hub.run_iteration()

        wait_until(is_published, "the rare alert on both feeds", on_poll=run_update)
        shown = serve_call(hub, read_routes, viewer, requests)
        shown |= {f"pattern {request}": body for request, body in pattern_responses.items()}
        shown |= {topic: normalize_body(payload) for topic, payload in dict(payloads).items()}
        shown["webhook"] = normalize_body(receiver.posts[0].body)
        walk_queries = (
            {},
            WALK_RANGE,
            WALK_RANGE | {"resolution": "total"},
            {"resolution": "period"},
        )
        walk_requests = [
            (path, query)
            for path, query in requests
            if query in walk_queries
            and re.search("map|events|configurations|figures|now|metrics", path)
        ]
        return shown, serve_call(hub, read_routes, admin, walk_requests)


@pytest.fixture(scope="module")
def walks(tmp_path_factory, mosquitto):
    directory = tmp_path_factory.mktemp("walks")
    return [
        read_hub(directory / "south", mosquitto, lane_y=1.2, stop_seconds=20),
        read_hub(directory / "north", mosquitto, lane_y=4.7, stop_seconds=45.5),
    ]


def list_differing_keys(first, second):
    assert first.keys() == second.keys()
    return [key for key in first if first[key] != second[key]]


def test_routes_and_feeds_are_independent_of_lone_walker_for_viewer(walks):
    (first, _), (second, _) = walks
    keys = list_differing_keys(first, second)
    assert not keys, "\n".join(
        f"{key}: {first[key]!s:.400} != {second[key]!s:.400}" for key in keys
    )


def test_routes_describe_lone_walker_with_points_permission(walks):
    """This shows that the comparison above would find each kind of leak."""
    paths = {key.split()[0] for key in list_differing_keys(walks[0][1], walks[1][1])}
    tables = [f"figures/{table}" for table in ("zones", "queues", "areas", "periods")]
    expected = "now", "map", "events", "configurations", *tables
    assert paths == {"/metrics", *(f"/api/v1/{path}" for path in expected)}


def test_viewer_gets_counts_and_reason_when_walk_is_withheld(walks):
    shown, permitted = walks[1]
    request = f"/api/v1/figures/zones {WALK_RANGE | {'resolution': 'total'}}"
    assert permitted[request]["rows"][0]["dwell"] == pytest.approx(48.5, abs=0.3)
    (zone,) = shown[request]["rows"]
    assert (zone["left"], zone["peak"], zone["withheld"]) == (1, 1, True)
    assert {zone[column] for column in ("people", "density", "speed", "dwell")} == {None}
    (queue,) = shown["/api/v1/figures/queues {'resolution': 'hour'}"]["rows"]
    assert (queue["served"], queue["mean_wait"]) == (7, pytest.approx(3, abs=0.3))
    assert shown[f"/api/v1/map {WALK_RANGE}"] == {"seen": None, "usual": None, "withheld": True}
    assert shown[f"/api/v1/map { {'start': START, 'end': END} }"]["seen"]
    assert [p["withheld"] for p in shown["pattern /api/v1/configurations {}"]] == [False, True]
    assert WITHHELD_SUMMARY in shown["/report {}"]
    assert shown["ff/alerts"]["alerts"][0]["text"] == WITHHELD_SUMMARY
