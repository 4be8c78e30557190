"""One run of the demo: first its live dashboard, then the results that it leaves."""

import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from floorflow_sim.demo import CURRENT_LOCAL_HOUR, RENDERED_SECONDS, DemoTimeline
from floorflow_sim.harness.checkpoint_history import INCIDENTS
from floorflow_sim.scenarios.checkpoint import CheckpointScenario
from floorflow_sim.sensors import rendered_camera
from support.browser import (
    PAGE_PATHS,
    PHONE_VIEWPORT,
    click_button,
    find_tile,
    load_page,
    open_browser_page,
    submit_dialog,
)
from support.commands import start_command


@pytest.mark.parametrize("hour", range(0, 24, 5))
def test_timeline_ends_in_morning_peak_at_any_hour(hour):
    timeline = DemoTimeline.from_end_time(1_800_000_123 + 3600 * hour, 300)
    zone = ZoneInfo(timeline.timezone)
    assert datetime.fromtimestamp(timeline.origin_timestamp, zone).strftime("%T") == "00:00:00"
    assert (timeline.render_start_seconds + RENDERED_SECONDS) // 3600 % 24 == CURRENT_LOCAL_HOUR


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's process, with its `login_link` and `output_directory`, once it is live."""
    directory = tmp_path_factory.mktemp("demo")
    with start_command("demo", "--out", directory, "--port", 0, stdout=subprocess.PIPE) as process:
        process.login_link = next(line.split()[-1] for line in process.stdout if "http://" in line)
        next(line for line in process.stdout if line.startswith("Running"))
        process.output_directory = directory
        yield process


class TestDashboard:
    """These tests share one browser, and must run before any that stops the demo."""

    @pytest.fixture(scope="class")
    @staticmethod
    def shared_page(chromium, demo):
        """A page that is logged in to the demo."""
        with open_browser_page(chromium, demo.login_link) as page:
            yield page

    @pytest.fixture
    def page(self, shared_page):
        """The shared page, whose size is restored and whose errors are checked after each test."""
        viewport = shared_page.viewport_size
        yield shared_page
        shared_page.set_viewport_size(viewport)
        errors, shared_page.errors = shared_page.errors, []
        assert errors == []

    def test_live_page_shows_people_map_and_tiles(self, page):
        load_page(page, "/")
        expect(page.locator("#freshness")).to_have_text("Live")
        expect(page.get_by_text("These people are simulated")).to_be_visible()
        expect(page.locator(".person").first).to_be_visible()
        expect(page.locator("[data-layer=map] image")).to_have_count(1)
        for title in ("People present", "Wait at X-ray", "In today at exit", "Configuration"):
            expect(find_tile(page, title)).not_to_have_class(re.compile("unknown"))

    def test_history_page_renames_configuration(self, page):
        load_page(page, "/history")
        click_button(page.locator(".gallery"), "Rename")
        submit_dialog(page, name="<b>Three lanes</b>")
        expect(page.locator(".key")).to_contain_text("<b>Three lanes</b>")

    def test_history_page_annotates_event_and_marks_it_expected(self, page):
        load_page(page, "/history")
        event = page.locator("article", has_text="“west wall”")
        click_button(event, "Note")
        submit_dialog(page, text="A tour group")
        expect(event).to_contain_text("Note: A tour group")
        click_button(event, "Expected")
        expect(event.locator(".pill")).to_have_text("Expected")

    def test_history_page_shows_period_selected_in_calendar_or_event(self, page):
        load_page(page, "/history")
        event = page.locator("article", has_text="“west wall”")
        box = page.locator(".calendar [data-kind=rare]").bounding_box()
        page.mouse.click(box["x"] + 2, box["y"] + box["height"] / 2)
        expect(page.locator(".sticky h2")).to_contain_text(re.compile(r"\d\d:\d[05] to"))
        click_button(event, "Show")
        expect(page.locator(".sticky")).to_contain_text("12:00 to")
        expect(page.locator(".sticky")).to_contain_text("The normal periods most like it")

    def test_trends_page_shows_service_level_and_comparisons(self, page):
        load_page(page, "/trends")
        expect(find_tile(page, "Served within 5 min")).to_contain_text(re.compile(r"\d%"))
        expect(page.locator(".chart .compared")).to_have_count(4)

    def test_behaviour_page_shows_routes_forecast_and_valence(self, page):
        load_page(page, "/behaviour")
        expect(page.locator(".route").first).to_be_attached()
        expect(find_tile(page, "Forecast in 5 min").locator("strong")).to_have_text(
            re.compile(r"\d")
        )
        expect(find_tile(page, "Crowd emotion")).to_contain_text(
            re.compile("normal|negative|positive")
        )

    @pytest.mark.parametrize("path", PAGE_PATHS)
    def test_page_fits_phone_width(self, page, path):
        page.set_viewport_size(PHONE_VIEWPORT)
        load_page(page, path)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]

    def test_report_page_has_calendar(self, page):
        page.goto("/report")
        expect(page.get_by_role("heading", name="Calendar")).to_be_visible()


@pytest.fixture(scope="module")
def output_directory(demo):
    """The demo's results, after a clean stop."""
    demo.terminate()
    assert demo.wait(timeout=120) == 0
    return demo.output_directory


@pytest.fixture
def database(output_directory):
    """A connection to the demo's database."""
    with closing(sqlite3.connect(output_directory / "floorflow.db")) as connection:
        yield connection


@pytest.fixture
def periods(database):
    """The (start, origin, people) of each stored period, in time order."""
    return database.execute("SELECT start, origin, people FROM periods ORDER BY 1").fetchall()


@pytest.fixture
def timeline(periods):
    """The timeline of this run, derived from its second rendered period."""
    return DemoTimeline.from_end_time(periods[865][0] + 305, 300)


def test_demo_finds_three_configurations(output_directory, database):
    assert "Configuration 3" in (output_directory / "report.html").read_text()
    sizes = database.execute("SELECT count(*) FROM labels WHERE pattern GROUP BY pattern")
    assert sum(size > 100 for (size,) in sizes) == 3


def test_demo_stores_three_simulated_days_and_then_rendered_periods(periods):
    assert [origin for _, origin, _ in periods[:866]] == (
        ["simulated centroids"] * 864 + ["rendered depth"] * 2
    )


def test_demo_detects_every_incident(database, timeline):
    events = database.execute("SELECT start, end, summary FROM events").fetchall()
    for incident in INCIDENTS:
        incident_time = timeline.origin_timestamp + incident.start_seconds
        assert any(start <= incident_time < end for start, end, _ in events)
    assert any("“west wall”" in summary for _, _, summary in events)


def test_demo_measures_rendered_crowd_within_6_percent(periods, timeline):
    start = timeline.render_start_seconds
    tracks = CheckpointScenario(4).simulate_tracks(
        start - rendered_camera.WARMUP_SECONDS, start + RENDERED_SECONDS
    )
    is_inside = (tracks.times >= start) & (abs(tracks.positions[:, 0] - 10) < 10)
    measured_count = (periods[864][2] + periods[865][2]) / 2
    assert measured_count == pytest.approx(is_inside.sum() / RENDERED_SECONDS, rel=0.06)
