"""Edits of a hub that is counting, through the API and in site.toml, running and stopped."""

import tarfile
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from floorflow_common import keys, protocol, settings_file
from floorflow_hub.analytics.calibration.pose_graph import CalibrationResult
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import load_site_settings
from floorflow_hub.core.settings_store import SettingsStore
from floorflow_hub.inputs.nodes.enrollment import InvitationRegistry
from floorflow_hub.storage.calibrations import load_active_poses, save_calibration
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.stored_settings import save_settings
from floorflow_hub.web import client
from floorflow_sim.harness.simulated_clock import SimulatedClock
from released.harness import DIRECTORY as RELEASED_DIRECTORY
from support.browser import click_button, load_page, open_browser_page, submit_dialog
from support.lanes import (
    SIMULATED_START_TIME,
    deliver_lane_frames,
    finalize_pending_periods,
    open_simulated_hub,
)
from support.web import ApiClient, SteppingAdminClient, run_hub_in_thread

SITE_TOML = f"""period = 60
[hub]
listen = "tcp://127.0.0.1:*"
web_port = 0

[[line]]
name = "door"  # Measured on site.
ends = [[3, 6], [3, 0]]

[[zone]]
name = "till"
outline = [[1, 1], [4, 1], [4, 5], [1, 5]]

[[alert]]
name = "Busy"
place = "till"
people = 0
hold = 0

[[node]]
name = "n0"
key = "{"a" * 64}"
[[node.camera]]
name = "c"
x = 3
y = 3
heading = 90
"""
TEXT_EDITS = {
    '"door"': '"entrance"',
    "[[3, 6], [3, 0]]": "[[3, 0], [3, 6.1]]",
    '"till"': '"desk"',
    '"n0"': '"north"',
    '"c"': '"left"',
}
RELEASED_RANGE = {"start": "2025-03-03T08:00", "end": "2025-03-03T10:00"}


def edit_through_api(admin):
    """Make the TEXT_EDITS with requests."""
    for entry_type, name, new_name in (
        ("line", "door", "entrance"),
        ("zone", "till", "desk"),
        ("node", "n0", "north"),
        ("camera", "north/c", "left"),
    ):
        body = {"type": entry_type, "name": name, "new_name": new_name}
        admin.call_api("PUT", "/setup/name", body)
    admin.call_api("PUT", "/setup/line", {"name": "entrance", "ends": [[3, 0], [3, 6.1]]})


@pytest.mark.parametrize("editor", ["api", "file of running hub", "file of stopped hub"])
def test_hub_keeps_counts_direction_and_alert_when_edited_within_period(tmp_path, editor):
    path = tmp_path / "site.toml"
    path.write_text(SITE_TOML)
    clock = SimulatedClock(SIMULATED_START_TIME)

    def deliver_frames(seconds, node_name):
        clock.advance_time(seconds)
        receipt = deliver_lane_frames(hub, clock.utc_time - seconds, clock.utc_time, node_name)
        assert receipt.refusal is None
        assert "c" in receipt.masks
        finalize_pending_periods(hub)

    with ExitStack() as stack:
        hub = stack.enter_context(open_simulated_hub(load_site_settings(path), tmp_path, clock))
        for seconds in (148, 1, 1):
            deliver_frames(seconds, "n0")
        ids = [entity["id"] for entity in SteppingAdminClient(hub).get_json("/entities")]
        if editor == "api":
            edit_through_api(SteppingAdminClient(hub))
        else:
            text = SITE_TOML
            for old, new in TEXT_EDITS.items():
                text = text.replace(old, new)
            path.write_text(text)
        if editor == "file of stopped hub":
            stack.close()
            hub = stack.enter_context(open_simulated_hub(load_site_settings(path), tmp_path, clock))
        for _ in range(3):
            clock.advance_time(0.5)
            hub.run_iteration()
        clock.advance_time(-1.5)
        deliver_frames(92, "north")

        admin = SteppingAdminClient(hub)
        rows = admin.get_json("/figures/counts", start=SIMULATED_START_TIME + 60)["rows"]
        assert [(row["line"], row["coverage"], row["geometry_changed"]) for row in rows] == [
            ("entrance", 1, is_changed) for is_changed in (False, True, False)
        ]
        for row in rows:
            assert (row["in"], row["out"]) == pytest.approx((61, 48), abs=2)
        assert [(entity["id"], entity["name"]) for entity in admin.get_json("/entities")] == list(
            zip(ids, ("entrance", "desk", "floor", "north/left"), strict=True)
        )
        alerts = hub.pipeline.database.execute("SELECT place, end FROM alerts").fetchall()
        assert alerts == [("desk", None)]
        assert load_site_settings(path).line[0].ends == ((3, 6.1), (3, 0))
        assert "# Measured on site." in path.read_text()


@pytest.fixture
def released_hub(tmp_path):
    """A hub on the data of version 1, with no analysis process and no webhook."""
    with tarfile.open(RELEASED_DIRECTORY / "data.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = replace(load_site_settings(tmp_path / "site.toml"), webhook=())
    settings_file.save_settings(tmp_path / "site.toml", settings)
    (tmp_path / "hub-data/inbox.db").unlink()
    with run_hub_in_thread(settings, tmp_path, is_analysis_enabled=False) as hub:
        yield hub


def test_api_shows_same_history_after_each_change_of_geometry(released_hub, tmp_path):
    admin = ApiClient.from_admin_key(released_hub.data_directory)

    def load_history(area):
        paths = "/calendar", "/map", "/events", "/configurations"
        rows = admin.get_json("/figures/periods", name=area, **RELEASED_RANGE)["rows"]
        return [admin.get_json(path, area=area, **RELEASED_RANGE) for path in paths] + [
            [row | {"area": None} for row in rows]
        ]

    expected = load_history("hall")
    assert all(expected)
    camera = {"name": "west", "x": 3, "y": 3, "heading": 97}
    admin.call_api("PUT", "/setup/camera", camera, node="gate")
    assert load_history("hall") == expected
    admin.call_api("PUT", "/setup/name", {"type": "area", "name": "hall", "new_name": "foyer"})
    path = tmp_path / "site.toml"
    path.write_text(path.read_text().replace("period = 60", "period = 300\ncell = 1"))
    admin.call_api("PUT", "/setup/area", {"name": "foyer", "outline": [[0, 0], [9, 0], [9, 6]]})
    assert load_history("foyer") == expected
    assert released_hub.pipeline.settings.period == 300
    admin.call_api("DELETE", "/setup/area", name="foyer")
    assert load_history("foyer") == expected
    for body, message in (
        ({"type": "line", "name": "none", "new_name": "x"}, "there is no line 'none'"),
        ({"type": "camera", "name": "gate/west", "new_name": "east"}, "'east' is used twice"),
        ({"type": "node", "name": "gate", "new_name": "a/b"}, "no slashes"),
    ):
        assert message in admin.call_failing_api("PUT", "/setup/name", body)


def test_dashboard_renames_adds_exit_and_marks_redraw(released_hub, chromium):
    database_query = "UPDATE zones SET version = 2 WHERE start >= 1740992400"
    released_hub.call_queue.submit_and_wait(
        lambda: released_hub.write_database(
            lambda database: database.execute(database_query), invalidates_results=False
        )
    )
    admin = ApiClient.from_admin_key(released_hub.data_directory)
    admin.call_api("PUT", "/setup/zone", {"name": "corridor", "outline": [[4, 2], [9, 2], [9, 6]]})
    admin.call_api("DELETE", "/setup/line", name="door")
    link = client.build_login_link(released_hub.data_directory, 3600)
    with open_browser_page(chromium, link) as page:
        load_page(page, "/setup#shapes")
        click_button(page.locator(".item", has_text="desk"), "Add an exit")
        expect(page.locator(".plan.picking")).to_be_visible()
        box = page.locator("[data-layer=shapes] .queue").bounding_box()
        for x, y in ((0.75, 0), (1, 0.5)):  # Round the upper right corner.
            page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])
        exits = page.locator("[data-layer=shapes] .exit")
        expect(exits).to_have_count(2)
        assert exits.last.get_attribute("d").count("L") == 2
        click_button(page.locator(".item", has_text="desk"), "Change")
        submit_dialog(page, minutes=3)
        click_button(page.locator(".item", has_text="desk"), "Rename")
        submit_dialog(page, name="<b>Tills</b>")
        click_button(page, "2. Cameras")
        click_button(page.locator("article", has_text="gate/east"), "Rename")
        submit_dialog(page, node="north", camera="right")
        expect(page.locator("article", has_text="north/right")).to_contain_text("by calibration")
        settings = released_hub.pipeline.settings
        (queue,) = settings.queue
        assert queue.name == settings.alert[0].place == "<b>Tills</b>"
        assert queue.target_minutes == 3
        assert [*queue.other_exits[0][0], *queue.other_exits[0][1]] == pytest.approx(
            [8, 1.8, 10, 1], abs=0.06
        )

        load_page(page, "/trends")
        page.get_by_label("Place").select_option(label="Former line: door")
        expect(page.locator(".tile strong").first).to_have_text("900")
        expect(page.locator(".chart .change")).to_have_count(0)
        page.get_by_label("Place").select_option(label="Zone: corridor")
        expect(page.locator(".chart .change")).to_have_count(6)
        expect(page.get_by_text("Redrawn on Mon 3 Mar")).to_be_visible()
        load_page(page, "/history")
        expect(page.locator(".sticky")).to_contain_text("09:59 to 10:00")


@pytest.mark.parametrize("is_replacement", [True, False])
def test_enrolled_node_has_calibrated_pose_only_if_it_is_replacement(tmp_path, is_replacement):
    path = tmp_path / "site.toml"
    path.write_text(SITE_TOML.partition("x = 3")[0].replace('"c"', '"n0"'))
    store = SettingsStore(path)
    invitations = InvitationRegistry(store, "f" * 64, lambda *_: None, SimulatedClock(0))
    with open_hub_database(tmp_path, is_writable=True) as database:
        save_settings(database, store.settings, is_live=True)
        save_calibration(database, CalibrationResult({"n0/n0": Pose(1, 2, 3)}, [], []), 0)
        if not is_replacement:
            store.update_settings(lambda document: document.pop("node"))
        code = invitations.create_invitation("n0", 60, is_replacement=is_replacement)
        code_key = keys.derive_public_key(keys.parse_enrollment_code(code).secret_key)
        request = protocol.encode_message(protocol.EnrollmentRequest(key="b" * 64, cameras=1))
        assert invitations.handle_enrollment(keys.encode_z85_key(code_key), request).node == "n0"
        poses = load_active_poses(database, load_site_settings(path))
    assert poses == ({"n0/n0": Pose(1, 2, 3)} if is_replacement else {})
