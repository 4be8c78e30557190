"""What the audit log records, and its search, download and page."""

import csv
import io
import json
import re
import socket
from contextlib import closing

import pytest
from PIL import Image
from playwright.sync_api import expect

from floorflow_common.filesystem import STAGING_PREFIX
from floorflow_hub.storage.access import AccessStore
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.series import Series
from floorflow_hub.storage.stored_settings import load_stored_settings
from floorflow_hub.web import client
from support.access import START_TIME, create_link_token, create_token_client, run_simulated_hub
from support.browser import (
    PHONE_VIEWPORT,
    click_button,
    load_page,
    open_browser_page,
    submit_dialog,
)
from support.web import TEST_PASSWORD, run_webhook_receiver

TRIANGLE = [[0, 0], [2, 0], [2, 2]]
SECRET = "hidden-signing-secret"
TIME_RANGE = {"start": str(START_TIME - 600), "end": str(START_TIME)}


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    with run_simulated_hub(tmp_path_factory.mktemp("audit")) as admin_client:
        yield admin_client


def create_series(data_directory):
    """Create the series of the area `hall`, which a hub does only once it has frames."""
    with open_hub_database(data_directory, is_writable=True) as database, database.atomic():
        Series.get_or_create(database, load_stored_settings(database)[0], "hall")


def list_operations(admin):
    """Return each operation of the OpenAPI document, by its method and its path under /api/v1."""
    return {
        (method.upper(), path.removeprefix("/api/v1")): operation
        for path, path_item in admin.get_json("/openapi.json")["paths"].items()
        for method, operation in path_item.items()
    }


def iter_changing_requests(admin, user, webhook_url):
    """Yield the method, path, body and query of a valid request to each route that is not GET."""
    Image.new("L", (8, 8)).save(image := io.BytesIO(), "PNG")
    yield "PUT", "/plan", image.getvalue(), {}
    yield "PUT", "/plan/frame", {"left": 0, "bottom": 0, "width": 12}, {}
    yield "POST", "/tallies", {"line": "door", **TIME_RANGE, "inward": 1, "outward": 2}, {}
    yield "DELETE", "/tallies", None, {"id": 1}
    create_series(admin.data_directory)
    yield "POST", "/edits", {"type": "relearn"}, {}
    (staging_directory := admin.data_directory / f"{STAGING_PREFIX}import").mkdir()
    with (
        open_hub_database(admin.data_directory, is_writable=False) as database,
        open_hub_database(staging_directory, is_writable=True) as staged_database,
    ):
        database.conn.backup(staged_database.conn)
    yield "POST", "/imports", {"folder": staging_directory.name, "start": 0, "end": 300}, {}
    yield "POST", "/calibration", {"seconds": 600}, {}
    yield "DELETE", "/calibration", None, {}
    yield "PUT", "/setup/aiming", {"camera": "gate/east", "on": False}, {}
    yield "PUT", "/setup/camera", {"name": "east", "x": 1, "y": 1}, {"node": "gate"}
    yield "POST", "/setup/invitation", {"node": "new"}, {}
    yield "DELETE", "/setup/node", None, {"name": "gate"}
    yield "PUT", "/setup/site", {"name": "Terminal", "timezone": "UTC"}, {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        broker = {"host": "127.0.0.1", "port": listener.getsockname()[1]}
        yield "PUT", "/setup/mqtt", broker | {"username": "hub", "password": SECRET}, {}
        yield "DELETE", "/setup/mqtt", None, {}
    for table, entry in {
        **{table: {"outline": TRIANGLE} for table in ("area", "zone", "mask")},
        "line": {"ends": TRIANGLE[:2]},
        "queue": {"outline": TRIANGLE, "exit": TRIANGLE[:2]},
        "alert": {"place": "hall", "people": 9},
        "webhook": {"url": f"{webhook_url}/{SECRET}", "secret": SECRET},
    }.items():
        yield "POST", f"/setup/{table}", {"name": "added", **entry}, {}
        if table == "mask":
            yield "PUT", "/setup/name", {"type": "mask", "name": "added", "new_name": "added"}, {}
        yield "PUT", f"/setup/{table}", {"name": "added", **entry}, {}
        if table == "webhook":
            yield "POST", "/setup/webhook/test", None, {"name": "added"}
        yield "DELETE", f"/setup/{table}", None, {"name": "added"}
    yield "POST", "/audit/export", {"detail": "counts"}, {}
    yield "POST", "/access/token", {"name": "added"}, {}
    yield "DELETE", "/access/token", None, {"name": "added"}
    yield "POST", "/access/user", {"name": "added", "password": SECRET}, {}
    yield "PUT", "/access/user", {"name": "added", "password": SECRET}, {}
    yield "DELETE", "/access/user", None, {"name": "added"}
    admin.create_user_client("revoked")
    yield "DELETE", "/access/session", None, {"id": user.get_json("/access/sessions")[0]["id"]}
    yield "PUT", "/access/password", {"current": TEST_PASSWORD, "password": SECRET}, {}
    yield "POST", "/access/logout", None, {}


def test_every_changing_route_writes_one_entry_without_secrets(admin):
    operations = list_operations(admin)
    untested_routes = {route for route in operations if route[0] != "GET"}
    user = admin.create_user_client("ana", role="admin")
    with run_webhook_receiver() as receiver:
        for method, path, body, query in iter_changing_requests(admin, user, receiver.url):
            previous_entries = admin.get_json("/audit", who="ana", most=1)
            user.call_api(method, path, body, **query)
            entry, *other_entries = admin.get_json("/audit", who="ana", most=2)
            assert other_entries == previous_entries, (method, path)
            assert entry["action"] == operations[method, path]["operationId"].replace("_", " ")
            untested_routes.remove((method, path))
    assert untested_routes == set()
    text = admin.send_request("GET", "/api/v1/audit/export").body.decode()
    assert not re.search(f"{SECRET}|{TEST_PASSWORD}", text)
    for action, expected in {
        "change user": "user added password changed",
        "name site": "name changed from floorflow to Terminal",
        "place camera": "node gate camera east x changed from none to 1; "
        "node gate camera east y changed from none to 1",
        "scale plan": "plan width changed from 30 to 12",
        "add webhook": f"webhook added added (name: added, host: 127.0.0.1:{receiver.server_port})",
    }.items():
        assert admin.get_json("/audit", action=action)[0]["summary"] == expected
    assert "line: door" in admin.get_json("/audit", action="remove tally")[0]["summary"]


def test_entry_gives_old_and_new_role(admin):
    admin.create_user_client("rui")
    admin.call_api("PUT", "/access/user", {"name": "rui", "role": "admin"})
    (entry,) = admin.get_json("/audit", most=1)
    assert entry["summary"] == "user rui role changed from viewer to admin"
    assert admin.get_json("/audit", search=entry["summary"]) == [entry]


def test_every_token_read_of_history_is_audited(admin):
    create_series(admin.data_directory)
    (admin.data_directory / "report.html").write_text("<p>The report</p>")
    reader = create_token_client(admin, "reader", role="admin", points=True)
    live_paths = "/now", "/health", "/site", "/plan", "/cameras"
    expected_actions = ["get report"]
    assert reader.send_request("GET", "/report").status == 200
    for (method, path), operation in list_operations(admin).items():
        if method == "GET":
            required = [
                each["name"] for each in operation.get("parameters", ()) if each["required"]
            ]
            query = {name: TIME_RANGE[name] for name in required if name in TIME_RANGE}
            response = reader.send_request("GET", f"/api/v1{path.format(table='counts')}", **query)
            if path not in live_paths:
                assert response.status == 200, (path, response.body)
                expected_actions.append(operation["operationId"].replace("_", " "))
    entries = admin.get_json("/audit", who="(token) reader")[::-1]
    assert [entry["action"] for entry in entries] == expected_actions


def test_poller_gets_one_entry_a_day_that_covers_its_widest_read(admin):
    poller = create_token_client(admin, "poller")

    def read_details():
        return [
            json.loads(each["detail"]) for each in admin.get_json("/audit", who="(token) poller")
        ]

    for index in range(4):
        time_range = {"start": START_TIME - 600 + 300 * index, "end": START_TIME + 300 * index}
        poller.get_json(f"/figures/{('counts', 'areas')[index % 2]}", **time_range)
    (detail,) = read_details()
    assert [detail[key] for key in ("table", "start", "end", "requests")] == [
        ["counts", "areas"],
        START_TIME - 600,
        START_TIME + 900,
        4,
    ]
    poller.get_json("/figures/counts")
    poller.get_json("/figures/counts", **TIME_RANGE)
    admin.clock.advance_time(86400)
    poller.get_json("/figures/counts", **TIME_RANGE)
    assert [(detail["start"], detail["requests"]) for detail in read_details()] == [
        (START_TIME - 600, 1),
        ("(any)", 6),
    ]


def test_plain_entry_is_filtered_and_downloaded_with_formulas_escaped(admin):
    sentence = '=HYPERLINK("x") keep.maps_days went from 400 to 30,\nat Évora'
    with closing(AccessStore(admin.data_directory)) as store:
        store.write_audit_entry("@editor", "", "edit site.toml", START_TIME - 86400, sentence)
    for query in (
        {"search": "éVORA maps_days"},
        {"action": "edit site.toml"},
        {"who": "@editor"},
        {"start": "2026-12-31", "end": "2027-01-01"},
    ):
        assert [entry["summary"] for entry in admin.get_json("/audit", **query)] == [sentence]
    for search in ("évora absent", "%", "*", "?", "maps_day_"):
        assert admin.get_json("/audit", search=search) == []
    assert "is not a time" in admin.call_failing_api("GET", "/audit", start="yesterday")
    body = admin.send_request("GET", "/api/v1/audit/export", who="@editor").body
    (row,) = csv.DictReader(io.StringIO(body.decode()))
    assert (row["time"], row["who"], row["summary"], row["detail"]) == (
        "2026-12-31T10:00:00+00:00",
        "'@editor",
        f"'{sentence}",
        f"'{sentence}",
    )
    assert admin.get_json("/audit", most=1)[0]["action"] == "export audit log"


def test_access_page_searches_log_and_fits_phone(admin, chromium):
    name = "<b>" + "long" * 15
    create_token_client(admin, name).get_json("/alerts")
    admin.create_user_client("vera")
    base_url = client.read_server_addresses(admin.data_directory).url
    with open_browser_page(
        chromium, f"{base_url}/login?key={create_link_token(admin, 900)}"
    ) as page:
        page.set_viewport_size(PHONE_VIEWPORT)
        load_page(page, "/access")
        expect(page.locator(".link-expiry")).to_have_text("Logged in by link until 10:15")
        assert not page.evaluate(
            "[...document.querySelectorAll('html, .scroll')]"
            ".some((node) => node.scrollWidth > node.clientWidth)"
        )
        click_button(
            page.locator("section", has_text="Sessions").locator("tr", has_text="vera"), "Revoke"
        )
        submit_dialog(page, "Revoke")
        page.get_by_label("Search").fill("revoke VERA")
        expect(page.locator(".audit tbody tr")).to_have_text([re.compile("revoke session")])
        with page.expect_download() as download:
            page.get_by_role("link", name="Download CSV").click()
        rows = csv.DictReader(download.value.path().read_text().splitlines())
        assert [row["action"] for row in rows] == ["export audit log", "revoke session"]
