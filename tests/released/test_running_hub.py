"""A hub and a node run on data directories that the released version wrote.

The tests share one hub. Each stage fixture depends on the previous one and returns what it
observed, so the tests may run in any order: stored -> delivered -> live -> audited.
"""

import base64
import hashlib
import hmac
import io
import json
import re
import socket
import sqlite3
import struct
import tomllib
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import msgspec
import pytest
from PIL import Image

from released.harness import (
    SNAPSHOT_DIRECTORY,
    Site,
    assert_matches_snapshot,
    get_keys,
    load_snapshot,
    wait_until,
)
from released.openapi_contract import find_violations
from released.peers import HttpClient, MqttHandler, WebhookHandler, connect_node, start_server
from released.scene import CAMERA_POSITIONS, START_TIME, get_camera_points, write_positions

STORED_RANGE = {"start": START_TIME, "end": START_TIME + 7200}
SPOOLED_RANGE = {"start": START_TIME + 7200, "end": START_TIME + 7440}
FIGURE_TABLES = "counts", "zones", "queues", "areas", "crowd"
PROSE_KEYS = "summary", "learning"
RECORDED_DELIVERY = (SNAPSHOT_DIRECTORY / "delivery.msgpack").read_bytes()


def find_free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def edit_file(path, pattern, replacement):
    text, match_count = re.subn(pattern, replacement, path.read_text())
    assert match_count == 1, f"{pattern!r} matches {path} {match_count} times"
    path.write_text(text)


def query_database(path, query, *parameters):
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        return connection.execute(query, parameters).fetchall()


def describe_schema(path):
    """Return a database's migration names, and each table's columns, keys and indexes."""
    migrations = query_database(path, "SELECT migration_set, name FROM _sqlite_migrations")
    schema = {"migrations": {"/".join(row): True for row in migrations}}
    tables = "SELECT name, wr FROM pragma_table_list WHERE name NOT LIKE '%sqlite%' ORDER BY name"
    for table, is_without_rowid in query_database(path, tables):
        columns = query_database(path, "SELECT * FROM pragma_table_info(?)", table)
        foreign_keys = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'
        indexes = (
            "SELECT group_concat(info.name) FROM pragma_index_list(?) AS list, "
            "pragma_index_info(list.name) AS info GROUP BY list.name"
        )
        schema[table] = {
            "without_rowid": is_without_rowid,
            # Each is [index, type, not null, default, position in the primary key].
            "columns": {name: [index, *rest] for index, name, *rest in columns},
            "foreign_keys": {key: rest for key, *rest in query_database(path, foreign_keys, table)},
            "indexes": {names: True for (names,) in query_database(path, indexes, table)},
        }
    return schema


def hash_pixels(encoded):
    """Hash an image's pixels, since its encoding depends on the library's version."""
    return hashlib.sha256(Image.open(io.BytesIO(encoded)).convert("RGBA").tobytes()).hexdigest()


def normalize_response(value):
    """Return a JSON value without generated prose, and with each PNG replaced by its hash."""
    if isinstance(value, dict):
        return {key: normalize_response(value[key]) for key in value if key not in PROSE_KEYS}
    if isinstance(value, list):
        return [normalize_response(item) for item in value]
    if isinstance(value, str) and value.startswith("data:image/png"):
        return hash_pixels(base64.b64decode(value.partition(",")[2]))
    return value


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("released"))
    site_file, node_file = site.directory / "site.toml", site.directory / "node.toml"
    with start_server(WebhookHandler) as receiver, start_server(MqttHandler) as broker:
        web_port, node_port = find_free_ports(2)
        address = f"tcp://127.0.0.1:{node_port}"
        edit_file(site_file, r"tcp://127.0.0.1:\*", address)
        edit_file(site_file, "web_port = 0", f"web_port = {web_port}")
        edit_file(site_file, r":\d+/alerts", f":{receiver.port}/alerts")
        edit_file(site_file, r"\Z", f'\n[mqtt]\nhost = "127.0.0.1"\nport = {broker.port}\n')
        edit_file(node_file, r"tcp://127.0.0.1:\d+", address)
        anonymous = HttpClient(web_port)

        def is_serving():
            with suppress(ConnectionError):
                return anonymous.send_request("GET", "/healthz").status == 200

        with site.start_command("hub", "serve", "--site", "site.toml") as process:
            wait_until(is_serving, "the hub answers /healthz", process)
            yield SimpleNamespace(
                site=site,
                data_directory=site.directory / "hub-data",
                process=process,
                address=address,
                public_key=bytes.fromhex(tomllib.loads(node_file.read_text())["hub_key"]),
                receiver=receiver,
                broker=broker,
                web_port=web_port,
                anonymous=anonymous,
                admin=anonymous.log_in("alice", site.credentials["password"]),
            )


@pytest.fixture(scope="module")
def stored(hub):
    """Read the released data through the API, once the hub has analyzed it again.

    The archive holds the results of a full analysis, so saving the new ones must change nothing.
    """
    admin = hub.admin
    archived_report_time = START_TIME + 7230

    def is_analyzed():
        health = admin.get("/health")
        assert not health["analysis_problem"]
        return health["last_analysis"] != archived_report_time

    wait_until(is_analyzed, "the hub has analyzed the stored maps", hub.process)
    paths = "/site", "/cameras", "/calibration", "/configurations", "/routes", "/tallies"
    responses = {path: admin.get(path) for path in (*paths, "/alerts", "/access")}
    for path in ("/calendar", "/map", "/events"):
        responses[path] = admin.get(path, **STORED_RANGE)
    (event,) = responses["/events"]
    responses["/map of the event"] = admin.get("/map", start=event["start"], end=event["end"])
    responses["/plan"] = hashlib.sha256(admin.get("/plan")).hexdigest()
    responses["/audit"] = admin.get("/audit")[1:]  # The newest is this run's login.
    figures = {
        table: admin.get(f"/figures/{table}", start=START_TIME + 6600, end=STORED_RANGE["end"])
        for table in (*FIGURE_TABLES, "periods")
    }
    for table in FIGURE_TABLES:
        figures[f"{table} total"] = admin.get(f"/figures/{table}", resolution="total")
    return SimpleNamespace(responses=normalize_response(responses), figures=figures)


@pytest.fixture(scope="module")
def delivered(hub, stored):
    """Run the node until the hub has counted every period in its spool."""
    directory = hub.site.directory

    def get_figures(table):
        return hub.admin.get(f"/figures/{table}", **SPOOLED_RANGE)["rows"]

    def is_counted():
        return get_figures("crowd")[-1]["coverage"] > 0  # A period's last table to be written.

    def are_sources_open():
        return all((directory / f"opened-{camera}-2").exists() for camera in CAMERA_POSITIONS)

    with hub.site.start_command("edge", "run", "--config", "node.toml", "--wait") as node:
        wait_until(is_counted, "the spooled periods are stored", hub.process, node)
        wait_until(are_sources_open, "the node has called its source plug-in", node)
    query = "SELECT count(*) FROM batches"
    ((batch_count,),) = query_database(directory / "node-data/spool.db", query)
    ((checkpoint,),) = query_database(hub.data_directory / "inbox.db", "SELECT state FROM carry")
    model_rows = query_database(hub.data_directory / "floorflow.db", "SELECT name FROM models")
    return SimpleNamespace(
        figures={table: get_figures(table) for table in FIGURE_TABLES},
        batch_count=batch_count,
        written_names={
            "checkpoint": get_keys(msgspec.msgpack.decode(checkpoint)),
            "models": {name: True for (name,) in sorted(model_rows)},
        },
    )


def encode_live_delivery(first_second, now):
    """Return a delivery of two frames a second up to `now`, in seconds after START_TIME."""
    template = msgspec.msgpack.decode(RECORDED_DELIVERY)
    batches = []
    for camera in CAMERA_POSITIONS:
        frames = []
        for sequence in range(int(2 * first_second), int(2 * now)):
            points = [struct.pack("<hh", *each) for each in get_camera_points(camera, sequence / 2)]
            frames.append([sequence, sequence / 2, b"".join(points)])
        batches.append(
            template["batches"][0] | {"boot": "live-boot", "camera": camera, "frames": frames}
        )
    echo = {"hub_time": START_TIME + now, "received": now}
    changes = {"boot": "live-boot", "sent": now, "echo": echo, "batches": batches, "live": []}
    return msgspec.msgpack.encode(template | changes)


@pytest.fixture(scope="module")
def live(hub, delivered):
    """Act as the node, and collect the live responses and feeds."""
    admin, site = hub.admin, hub.site
    secret_key = (site.directory / "node-data/secret.key").read_bytes()
    # Replacing the limit closes the released alert, and opens another.
    limit = {"name": "Occupied", "place": "hall", "people": 1, "hold": 0}
    admin.call_api("POST", "/setup/alert", limit)
    admin.call_api("DELETE", "/setup/alert", name="Long queue")
    observed = SimpleNamespace()

    with connect_node(hub.address, hub.public_key, secret_key) as send_message:
        observed.receipt = send_message(RECORDED_DELIVERY)
        send_message(msgspec.msgpack.encode({"version": 1}))  # A refusal has a metric of its own.
        first_second = site.get_time() - START_TIME - 30

        def is_live():
            receipt = send_message(encode_live_delivery(first_second, site.get_time() - START_TIME))
            assert receipt["refusal"] is None
            observed.responses = {path: admin.get(path) for path in ("/now", "/points", "/health")}
            observed.metrics = admin.send_request("GET", "/metrics").content.decode()
            observed.topics = dict(hub.broker.messages)
            now, health = observed.responses["/now"], observed.responses["/health"]
            return (
                now["queues"]["desk"]["predicted_wait"] is not None
                and now["crowds"]["hall"]["people"] is not None
                and observed.responses["/points"]["zones"]["hall"]
                and all(camera["rate"] for camera in health["cameras"])
                and any(b"Occupied" in payload for payload in observed.topics.values())
                and any(b"Occupied" in body for _, body in hub.receiver.messages)
            )

        wait_until(is_live, "live figures and an alert are published", hub.process)
    observed.responses["/setup/feeds"] = admin.get("/setup/feeds")
    observed.responses["web.json"] = json.loads((hub.data_directory / "web.json").read_text())
    observed.responses["error"] = json.loads(admin.send_request("GET", "/api/v1/map").content)
    observed.responses["/setup/webhook/test"] = admin.call_api(
        "POST", "/setup/webhook/test", name="control"
    )
    observed.webhooks = list(hub.receiver.messages)
    return observed


@pytest.fixture(scope="module")
def audited(hub, live):
    """Call every audited operation, and return the audit log."""
    admin, site, call_api = hub.admin, hub.site, hub.admin.call_api
    password = site.credentials["password"]
    event_time = str(START_TIME + 3100)
    triangle = [[0, 0], [2, 0], [2, 2]]
    observed = SimpleNamespace()

    admin.get("/export/counts", **STORED_RANGE, resolution="hour", name="door", format="csv")
    call_api("POST", "/audit/export", {"detail": "counts"})
    write_positions(site.directory / "history.csv", -600, -480)
    site.run_command("hub", "import", "history.csv", "--site", "site.toml")
    call_api("PUT", "/plan", admin.get("/plan"))
    call_api("PUT", "/plan/frame", {"left": 0, "bottom": 0, "width": 12})
    tally_range = {key: str(value) for key, value in STORED_RANGE.items()}
    call_api("POST", "/tallies", {"line": "door", **tally_range, "inward": 1, "outward": 2})
    call_api("DELETE", "/tallies", id=1)
    for edit in (
        {"type": "rename", "area": "hall", "number": 1, "name": "Renamed"},
        {"type": "expect", "time": event_time, "undo": True},
        {"type": "note", "time": event_time, "text": "Edited"},
        {"type": "relabel", "origin": "A", "destination": "B", "valence": "normal"},
        {"type": "relearn"},
        {"type": "rollback"},
    ):
        call_api("POST", "/edits", edit)
    call_api("POST", "/calibration", {"seconds": 600})
    call_api("DELETE", "/calibration")
    call_api("PUT", "/setup/aiming", {"camera": "gate/west", "on": False})
    call_api("PUT", "/setup/camera", {"name": "east", "x": 9, "y": 3, "heading": 90}, node="gate")
    call_api("PUT", "/setup/site", {"name": "Renamed", "timezone": "UTC"})
    call_api("PUT", "/setup/mqtt", {"host": "127.0.0.1", "port": hub.broker.port})
    call_api("DELETE", "/setup/mqtt")
    for table, entry in {
        "area": {"outline": triangle},
        "zone": {"outline": triangle},
        "mask": {"outline": triangle},
        "line": {"ends": triangle[:2]},
        "queue": {"outline": triangle, "exit": triangle[:2]},
        "alert": {"place": "hall", "people": 1000},
        "webhook": {"url": f"http://127.0.0.1:{hub.receiver.port}/", "secret": password},
    }.items():
        call_api("POST", f"/setup/{table}", {"name": "added", **entry})
        call_api("PUT", f"/setup/{table}", {"name": "added", **entry})
        call_api("DELETE", f"/setup/{table}", name="added")

    code = call_api("POST", "/setup/invitation", {"node": "added"})["code"]
    enrolment_key = hashlib.sha256(base64.b32decode(code)).digest()
    with connect_node(hub.address, hub.public_key, enrolment_key) as send_message:
        observed.welcome = send_message((SNAPSHOT_DIRECTORY / "enrolment.msgpack").read_bytes())
    code = call_api("POST", "/setup/invitation", {"node": "added", "replaces": True})["code"]
    (new_node := site.directory / "new-node").mkdir()
    (new_node / "board.toml").write_text('provider = "openvino"\nthreads = 2\nfps = 6\n')
    site.run_command(
        *("edge", "enroll", "--hub", hub.address, "--code", code),
        *("--source", "idle:a", "--source", "idle:b"),
        *("--board", new_node / "board.toml", "--config", new_node / "node.toml"),
    )
    observed.node_settings = tomllib.loads((new_node / "node.toml").read_text())
    call_api("DELETE", "/setup/node", name="added")

    call_api("POST", "/access/token", {"name": "added"})
    call_api("DELETE", "/access/token", name="added")
    call_api("POST", "/access/user", {"name": "carol", "password": password})
    call_api("PUT", "/access/user", {"name": "carol", "points": True})
    carol = hub.anonymous.log_in("carol", password)
    carol.call_api("PUT", "/access/password", {"current": password, "password": password})
    carol.call_api("POST", "/access/logout")
    call_api("DELETE", "/access/user", name="carol")
    hub.anonymous.send_request("POST", "/login", "name=carol&password=wrong")
    observed.entries = admin.get("/audit", most=1000)
    return observed


def test_released_credentials_work(hub, stored):
    credentials = hub.site.credentials
    token_client = HttpClient(hub.web_port, Authorization=f"Bearer {credentials['token']}")
    session_client = HttpClient(hub.web_port, Cookie=credentials["cookie"])
    for viewer in (
        token_client,
        session_client,
        hub.anonymous.log_in("bob", credentials["password"]),
    ):
        assert viewer.get("/site")["period"] == 60
        assert viewer.send_request("GET", "/api/v1/points").status == 403
    assert hub.admin.send_request("GET", "/api/v1/points").status == 200
    assert hub.anonymous.send_request("GET", "/api/v1/site").status == 401


def test_stored_records_equal_released_ones(stored):
    assert_matches_snapshot("stored-records", stored.responses)


def test_stored_figures_equal_released_ones(stored):
    assert_matches_snapshot("stored-figures", stored.figures)


def test_spool_is_counted_and_open_waits_complete(delivered):
    assert_matches_snapshot("delivered-figures", delivered.figures)
    assert delivered.batch_count == 0
    # These waits are longer than the period, so they can only come from the inbox's checkpoint.
    first_period = delivered.figures["queues"][0]
    assert first_period["served"] > 0
    assert first_period["mean_wait"] > 120
    assert not first_period["at_least"]


def test_checkpoint_and_model_are_written_with_released_names(delivered):
    assert_matches_snapshot("written-names", delivered.written_names)


def test_databases_keep_released_schemas(hub, delivered, tmp_path):
    """Both the released databases and the ones that this version creates."""
    new_site = Site(tmp_path)
    paths = [f"hub-data/{name}.db" for name in ("floorflow", "inbox", "access")]
    paths.append("node-data/spool.db")
    (tmp_path / "new.toml").write_text(
        '[hub]\ndata = "new/hub-data"\nlisten = "tcp://127.0.0.1:*"\nweb_port = 0\n'
    )
    edit_file(tmp_path / "node.toml", '"node-data"', '"new/node-data"')
    with socket.socket() as silent_hub:
        silent_hub.bind(("127.0.0.1", 0))
        edit_file(tmp_path / "node.toml", ":5720", f":{silent_hub.getsockname()[1]}")
        with (
            new_site.start_command("hub", "serve", "--site", "new.toml") as new_hub,
            new_site.start_command("edge", "run", "--wait") as new_node,
        ):
            started_files = tmp_path / "new/hub-data/web.json", tmp_path / "opened-west-2"
            wait_until(
                lambda: all(path.exists() for path in started_files),
                "the hub and the node have created their databases",
                new_hub,
                new_node,
            )
    for directory in (hub.site.directory, tmp_path / "new"):
        schemas = {path: describe_schema(directory / path) for path in paths}
        assert_matches_snapshot("schemas", schemas)


def test_openapi_document_keeps_released_contract(hub):
    document = hub.admin.get("/openapi.json")
    assert find_violations(load_snapshot("openapi", document), document) == []


def test_released_routes_exist(hub, stored):
    pages = "history", "trends", "behaviour", "alerts", "health", "setup", "feeds", "access"
    for page in ("", *pages, "login", "report", "metrics", "healthz"):
        assert hub.admin.send_request("GET", f"/{page}").status == 200, page


def test_hub_replies_to_recorded_messages(live, audited):
    receipt = live.receipt | {"hub_time": "varies", "room": "varies"}
    assert receipt.keys() == live.receipt.keys()
    replies = msgspec.to_builtins({"receipt": receipt, "welcome": audited.welcome})
    assert_matches_snapshot("protocol-replies", replies)
    # A released node rejects a reply that has an additional field.
    assert replies == load_snapshot("protocol-replies", replies)


def test_enroll_writes_released_settings(audited):
    assert_matches_snapshot("enrolled-node", audited.node_settings | {"hub": "varies"})


def test_live_responses_keep_released_keys(live):
    keys = get_keys(live.responses)
    # What these contain varies from second to second. The OpenAPI contract covers it.
    keys["/now"]["crowds"]["hall"] = {key: {} for key in keys["/now"]["crowds"]["hall"]}
    keys["/health"]["dropped"] = {}
    assert_matches_snapshot("live-keys", keys)


def test_metrics_keep_released_names_and_labels(live):
    metrics = {
        name: {"type": kind, "series": {}}
        for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", live.metrics, re.M)
    }
    for name, labels in re.findall(r"^(floorflow_\w+)(\S*) ", live.metrics, re.M):
        metrics[name]["series"][labels] = True
    # Whether these have samples depends on timing.
    for name in ("dropped_frames_total", "last_backup_timestamp_seconds"):
        metrics[f"floorflow_{name}"]["series"] = {}
    assert_matches_snapshot("metrics", metrics)


def test_mqtt_keeps_released_topics_and_keys(live):
    topics = {}
    for topic, payload in sorted(live.topics.items()):
        if topic.endswith("/availability"):
            topics[topic] = payload.decode()
        elif topic.endswith("/config"):  # Home Assistant's discovery messages are constant.
            topics[topic] = json.loads(payload)
        else:
            topics[topic] = get_keys(json.loads(payload))
    assert_matches_snapshot("mqtt", topics)


def test_released_outbox_is_delivered(live):
    headers, body = live.webhooks[0]
    assert_matches_snapshot("outbox", {"id": headers["webhook-id"], "body": body.decode()})


def test_webhooks_keep_released_keys_and_signature(live):
    keys = {}
    for headers, body in live.webhooks:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        digest = hmac.digest(b"test-only webhook secret", signed, "sha256")
        assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
        message = json.loads(body)
        keys[message["type"]] = get_keys(message)
    assert_matches_snapshot("webhooks", keys)


def test_audit_log_keeps_released_actions_and_detail_keys(audited):
    actions = {}
    for entry in sorted(audited.entries, key=lambda entry: (entry["action"], entry["id"])):
        if entry["time"] > SPOOLED_RANGE["end"]:
            detail = json.loads(entry["detail"] or "{}")
            assert not detail.keys() & {"password", "current", "secret", "url"}
            action = f"{entry['action']} {detail['type']}" if "type" in detail else entry["action"]
            actions[action] = get_keys(detail)
    assert_matches_snapshot("audit-actions", actions)
