"""From an empty hub to a counted line in Chromium, with no file edited on the way."""

import csv
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import standardwebhooks
from msgspec.structs import replace
from PIL import Image
from playwright.sync_api import expect

from floorflow_hub.analytics.calibration.pose_graph import CalibrationResult, CameraPairResidual
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import AlertRule, SiteCameraSettings, load_site_settings
from floorflow_hub.storage.calibrations import save_calibration
from floorflow_hub.web import client
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.processes import find_free_port, start_fake_node, start_hub
from support.browser import (
    PAGE_PATHS,
    click_button,
    find_tile,
    load_page,
    open_browser_page,
    submit_dialog,
)
from support.commands import run_command, wait_until
from support.web import TEST_PASSWORD, ApiClient, run_hub_in_thread, run_webhook_receiver

ZONE_NAMES = "<script>alert(1)</script>", "=1+1", "a/#"
PLAN_WIDTH_METERS = 12  # The camera sees about the middle 6 m.


def click_plan_positions(page, *positions):
    """Click the plan at `positions`, in meters from its lower left corner."""
    expect(page.locator(".plan.picking")).to_be_visible()
    box = page.locator("image.picture").bounding_box()
    for x, y in positions:
        scale = box["width"] / PLAN_WIDTH_METERS
        page.mouse.click(box["x"] + x * scale, box["y"] + box["height"] - y * scale)


def add_floor_plan(page, directory):
    """Name the site, upload a plan and set its scale."""
    load_page(page, "/setup")
    click_button(page, "Change")
    with page.expect_navigation():
        page.locator("dialog [name=name]").fill("<i>Hall</i>")
        page.locator("dialog [name=timezone]").select_option("Asia/Tokyo")
        click_button(page, "Save")
    Image.new("RGB", (1200, 800), "white").save(directory / "plan.png")
    page.locator("[name=plan]").set_input_files(directory / "plan.png")
    click_button(page, "Set the scale")
    click_plan_positions(page, (1, 1), (11, 1))
    submit_dialog(page, metres=10)
    expect(
        page.get_by_text(re.compile(r"The picture is (12|11\.9\d?|12\.0\d) m wide"))
    ).to_be_visible()


def add_camera(page, directory, stack):
    """Enroll, start, aim and position a node's camera, and return the node's process."""
    click_button(page, "2. Cameras")
    click_button(page, "Enrol a node")
    submit_dialog(page, "Get a code", node="gate")
    run_command("edge", *page.inner_text("code.copy").split()[1:], cwd=directory)
    expect(page.locator("dialog")).to_contain_text("Enrolled")
    click_button(page, "Close")
    node = start_fake_node(directory, [], "node.toml", 0, "boot")
    stack.callback(node.stop)
    expect(page.locator("article")).to_contain_text("OK")

    click_button(page, "Calibrate")
    submit_dialog(page, "Start", seconds=0)
    expect(page.get_by_text("Nothing was changed: no camera can be placed")).to_be_visible()
    click_button(page, "Aim")
    expect(page.locator("dialog")).to_contain_text("It sees 42.3 m² of floor")
    expect(page.locator("dialog .view")).to_be_visible()
    click_button(page, "Close")
    click_button(page, "Place")
    click_plan_positions(page, (6, 4), (6, 7))
    submit_dialog(page)
    expect(page.locator("article")).to_contain_text(re.compile("OK.*by hand"))
    return node


def draw_shapes(page):
    """Draw a line, three zones, a queue and a mask."""
    click_button(page, "3. Lines and zones")
    click_button(page, "Draw a line")
    click_plan_positions(page, (6, 7), (6, 1))
    submit_dialog(page, name="=Door")
    for name in ZONE_NAMES:
        click_button(page, "Draw a zone")
        click_plan_positions(page, (3.5, 1), (8.5, 1), (8.5, 7), (3.5, 7), (3.5, 1))
        submit_dialog(page, name=name)
        expect(page.get_by_role("heading", name=name)).to_be_visible()
    click_button(page, "Draw a queue")
    click_plan_positions(page, (4, 1), (8, 1), (8, 7), (4, 7), (4, 1), (8.2, 1.2), (7.9, 6.8))
    submit_dialog(page, name="Tills", minutes=2)
    click_button(page, "Draw a mask")
    click_plan_positions(page, (0.5, 6), (2, 6), (2, 7.5))
    click_button(page, "Finish")
    submit_dialog(page, name="Desk")
    expect(page.locator(".plan .mask")).to_be_visible()


def check_counts_tally_and_export(page, admin):
    """Check the live counts, compare a manual tally, and export a table."""
    load_page(page, "/")
    expect(find_tile(page, "In today at =Door").locator("strong")).to_have_text(
        re.compile(r"^[1-9]")
    )
    expect(page.locator(".person").first).to_be_visible()
    assert page.locator("td:first-child").all_inner_texts() == list(ZONE_NAMES)
    assert page.title() == "Now · <i>Hall</i>"

    def fetch_covered_periods():
        """Return the fully covered periods with crossings whose times include seconds."""
        rows = admin.get_json("/figures/counts")["rows"]
        return [
            row
            for row in rows
            if row["coverage"] == 1
            and row["in"]
            and row["start"][17:19] != "00" != row["end"][17:19]
        ]

    row = wait_until(fetch_covered_periods, "a fully covered period with crossings")[0]
    load_page(page, "/setup#check")
    click_button(page, "Enter a tally")
    submit_dialog(
        page,
        start=row["start"][:19],
        end=row["end"][:19],
        inward=2 * row["in"],
        outward=2 * row["out"],
    )
    expect(page.locator("article .pill")).to_have_text("50% apart")

    load_page(page, "/trends")
    click_button(page, "Export")
    with page.expect_download() as download:
        submit_dialog(page, "Download", table="zones", resolution="day")
    rows = csv.DictReader(Path(download.value.path()).read_text().splitlines())
    assert {row["zone"] for row in rows} == {ZONE_NAMES[0], "'=1+1", "a/#"}


def configure_alerts_and_access(page, receiver):
    """Add a webhook, a limit and a user, and check the effect of each."""
    load_page(page, "/feeds")
    click_button(page, "Add a webhook")
    secret = page.locator("dialog [name=secret]").input_value()
    submit_dialog(page, name="Control room", url=receiver.url)
    click_button(page, "Test")
    expect(page.locator("#toast")).to_have_text("The test was delivered.")
    post = receiver.posts[-1]
    assert standardwebhooks.Webhook(secret).verify(post.body, dict(post.headers))["type"] == "test"
    load_page(page, "/alerts")
    click_button(page, "Add a limit")
    submit_dialog(page, name="<b>Busy</b>", place=ZONE_NAMES[0], figure="people", above=0, hold=1)
    expect(page.locator(".alert")).to_contain_text(f"<b>Busy</b> · {ZONE_NAMES[0]}")
    wait_until(lambda: receiver.posts[-1].json["type"] == "alert.opened", "the alert's webhook")
    load_page(page, "/access")
    click_button(page, "Add a user")
    submit_dialog(page, name="vera", password=TEST_PASSWORD)
    expect(page.locator("section", has_text="Audit log")).to_contain_text("add line")


def test_dashboard_sets_up_empty_hub_until_line_is_counted(tmp_path, chromium):
    run_command("hub", "init", cwd=tmp_path)
    # A short period and free ports are all that the dashboard cannot set.
    with (tmp_path / "site.toml").open("a") as site_file:
        site_file.write(
            f'period = 4\n[hub]\nlisten = "tcp://127.0.0.1:{find_free_port()}"\nweb_port = 0\n'
        )
    data_directory = tmp_path / "hub-data"
    log_lines = []
    with ExitStack() as stack:
        hub = start_hub(tmp_path, log_lines)
        stack.callback(hub.stop)
        assert hub.ready_event.wait(120), log_lines
        page = stack.enter_context(
            open_browser_page(chromium, run_command("hub", "link", data_directory).strip())
        )
        expect(page.get_by_text("No camera is placed yet")).to_be_visible()
        for path in PAGE_PATHS:
            load_page(page, path)

        add_floor_plan(page, tmp_path)
        node = add_camera(page, tmp_path, stack)
        draw_shapes(page)
        settings = load_site_settings(tmp_path / "site.toml")
        assert settings.cameras["gate/gate"].pose == pytest.approx((6, 4, 90), abs=0.06)
        assert [*settings.line[0].ends[0], *settings.queue[0].exit[0]] == pytest.approx(
            [6, 7, 8, 1.2], abs=0.06
        )
        check_counts_tally_and_export(page, ApiClient.from_admin_key(data_directory))
        configure_alerts_and_access(page, stack.enter_context(run_webhook_receiver()))
        for path in PAGE_PATHS:
            load_page(page, path)

        click_button(page, "Log out")
        page.get_by_label("Name").fill("vera")
        page.get_by_label("Password").fill(TEST_PASSWORD)
        click_button(page, "Log in")
        expect(page.locator("#freshness")).to_have_text("Live")
        for path in set(PAGE_PATHS) - {"/setup", "/feeds"}:
            load_page(page, path)
        load_page(page, "/")
        expect(find_tile(page, "People present").locator("strong")).to_have_text(re.compile(r"\d"))
        expect(page.locator(".person")).to_have_count(0)
        coverage_mask = page.locator("[data-layer=unwatched] mask path[fill-rule]")
        expect(coverage_mask).to_have_count(1)

        node.stop()
        expect(page.locator("#freshness")).to_have_text("No camera is live")
        expect(find_tile(page, "People present").locator("strong")).to_have_text("Unknown")
        expect(coverage_mask).to_have_count(0)
        hub.popen.send_signal(signal.SIGSTOP)
        stack.callback(hub.popen.send_signal, signal.SIGCONT)
        expect(page.locator("#freshness")).to_contain_text("Stale: no answer from the hub since")
        expect(page.locator(".tiles")).to_have_css("opacity", "0.4")
        hub.popen.send_signal(signal.SIGCONT)
        expect(page.locator("#freshness")).to_have_text("No camera is live")
    assert not [line for line in log_lines if "Traceback" in line]


def test_dashboard_edits_and_repairs_existing_site(tmp_path, chromium, silent_hub):
    settings = build_lane_settings(tmp_path, 2, 300)
    unplaced = replace(settings.node[1], camera=(SiteCameraSettings("c"),))
    settings = replace(
        settings,
        node=(settings.node[0], unplaced),
        alert=(AlertRule("Full", "zone 0.0", people=9),),
    )
    with run_hub_in_thread(settings, tmp_path, is_analysis_enabled=False) as hub:
        calibration = CalibrationResult(
            {"n1/c": Pose(9, 3, 91)}, [CameraPairResidual(("n0/c", "n1/c"), 0.021, 0.05, 340)], []
        )
        hub.call_queue.submit_and_wait(
            lambda: hub.write_database(
                lambda database: save_calibration(database, calibration, 0),
                invalidates_results=True,
            )
        )
        admin = ApiClient.from_admin_key(hub.data_directory)
        with open_browser_page(chromium, client.build_login_link(hub.data_directory, 3600)) as page:
            load_page(page, "/setup#cameras")
            expect(page.get_by_role("row").last).to_have_text("n0/c and n1/c2.1 cm5 cm340")
            second_camera = page.locator("article", has_text="n1/c")
            expect(second_camera).to_contain_text("At 9, 3, facing 91°, by calibration")
            click_button(page, "Go back")
            submit_dialog(page, "Go back")
            expect(second_camera).to_contain_text("not placed")
            click_button(second_camera, "Replace")
            submit_dialog(page, "Get a code")
            run_command("edge", *page.inner_text("code.copy").split()[1:], cwd=tmp_path)
            expect(page.locator("dialog")).to_contain_text("Enrolled")
            assert load_site_settings(tmp_path / "site.toml").node[1].key != unplaced.key
            click_button(page, "Close")

            click_button(page, "3. Lines and zones")
            click_button(page.locator(".item", has_text="line 0.0"), "Change")
            submit_dialog(page, swap=True)
            assert hub.pipeline.settings.line[0].vertices == settings.line[0].ends[::-1]
            click_button(page.locator(".item", has_text="zone 0.0"), "Remove")
            click_button(page.locator("dialog"), "Remove")
            expect(page.locator("dialog")).to_contain_text("alert 'Full' is about 'zone 0.0'")
            click_button(page, "Cancel")
            click_button(page, "1. Plan")
            invalid_upload = {"name": "plan.png", "mimeType": "image/png", "buffer": b"<svg/>"}
            page.locator("[name=plan]").set_input_files(invalid_upload)
            expect(page.locator("#toast")).to_contain_text("not a whole PNG")
            assert ["400" in page.errors.pop() for _ in range(2)] == [True, True]

            load_page(page, "/feeds")
            click_button(page, "Connect a broker")
            submit_dialog(page, host="127.0.0.1", port=silent_hub.rpartition(":")[2])
            expect(page.locator("main")).to_contain_text("cannot be reached")
            load_page(page, "/access")
            click_button(page, "Make a token")
            submit_dialog(page, name="grafana")
            assert ApiClient(hub.data_directory, page.inner_text("code.copy")).get_json(
                "/site"
            ) == admin.get_json("/site")
