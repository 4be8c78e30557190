"""An open alert shows its present value and limit, and keeps its opening text as history."""

import pytest

from floorflow_hub.core.settings import AlertRule, QueueRegion, SiteSettings
from floorflow_hub.outputs.mqtt import MqttTopics
from floorflow_hub.pipeline.alerts import AlertDebouncer, LimitEvaluator
from floorflow_hub.pipeline.snapshot import LiveSnapshot, QueueSnapshot
from floorflow_hub.storage.alerts import load_alerts, save_alerts
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.queries.alert_log import load_alert_page

BOX = (0, 0), (2, 0), (2, 2), (0, 2)
OPENING_TEXT = "6 minutes' wait, over the limit of 5"


def update_wait_alert(debouncer, wait_seconds, limit_minutes=5, coverage=1, elapsed_seconds=1):
    """Evaluate a wait rule with a hold of 10 s, and return the alerts that open or close."""
    settings = SiteSettings(
        queue=(QueueRegion("desk", BOX, BOX[:2]),),
        alert=(AlertRule("Long wait", "desk", wait_minutes=limit_minutes, hold=10),),
    )
    queues = {"desk": QueueSnapshot(coverage, 9, wait_seconds)}
    conditions = LimitEvaluator(settings).evaluate_conditions(
        LiveSnapshot(0, {}, {}, queues, {}, {}, [])
    )
    return debouncer.update_alerts(conditions, elapsed_seconds, 100)


@pytest.fixture
def debouncer():
    """A debouncer with one alert, which opened with OPENING_TEXT."""
    debouncer = AlertDebouncer([], 0)
    (alert,) = update_wait_alert(debouncer, 360, elapsed_seconds=10)
    assert (alert.text, alert.value, alert.limit) == (OPENING_TEXT, 6, 5)
    return debouncer


@pytest.mark.parametrize(
    ("wait_seconds", "limit", "coverage", "expected_value", "expected_text"),
    [
        (1200, 5, 1, 20, "20 minutes' wait, over the limit of 5"),
        (360, 3, 1, 6, "6 minutes' wait, over the limit of 3"),
        (301, 5, 1, 5.02, "5.02 minutes' wait, over the limit of 5"),
        (120, 5, 1, 2, "2 minutes' wait, within the limit of 5"),
        (120, 5, 0.2, 2, "At least 2 minutes' wait, mostly out of view; the limit is 5"),
        (None, 5, 1, None, "Unknown now; the limit is 5 minutes' wait"),
    ],
)
def test_open_alert_has_present_value_and_limit(
    debouncer, wait_seconds, limit, coverage, expected_value, expected_text
):
    assert update_wait_alert(debouncer, wait_seconds, limit, coverage) == []
    (alert,) = debouncer.open_alerts.values()
    assert (alert.text, alert.value, alert.limit) == (expected_text, expected_value, limit)
    assert alert.opening_text == OPENING_TEXT


def test_mqtt_message_has_present_text_of_open_alert(debouncer):
    update_wait_alert(debouncer, 1200, 3)
    messages = MqttTopics(SiteSettings(), "hub").build_messages(
        LiveSnapshot(0, {}, {}, {}, {}, {}, []), list(debouncer.open_alerts.values()), 0
    )
    assert "wait, over the limit of 3" in str(messages)


def test_alert_log_has_present_text_while_open_and_opening_text_afterwards(debouncer, tmp_path):
    update_wait_alert(debouncer, 1200)
    open_alerts = list(debouncer.open_alerts.values())
    with open_hub_database(tmp_path, is_writable=True) as database:
        save_alerts(database, open_alerts, [])
        (listed,) = load_alert_page(database, 9, 9, open_alerts)
        assert listed.text == "20 minutes' wait, over the limit of 5"
        restarted = AlertDebouncer(load_alerts(database, "end IS NULL"), 1)
        (closed,) = update_wait_alert(restarted, 60, elapsed_seconds=10)
        save_alerts(database, [closed], [])
        assert load_alert_page(database, 9, 9) == [closed]
    assert (closed.text, closed.opening_text, closed.value) == (OPENING_TEXT, OPENING_TEXT, None)
