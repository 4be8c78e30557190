"""Tests of alert conditions, their debouncing, and the validation of their settings."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common import settings_file
from floorflow_common.errors import InputError
from floorflow_hub.core.settings import AlertRule, QueueRegion, Region, SiteSettings
from floorflow_hub.pipeline.alerts import AlertCondition, AlertDebouncer, LimitEvaluator
from floorflow_hub.pipeline.snapshot import AreaSnapshot, LiveSnapshot, QueueSnapshot, ZoneSnapshot
from floorflow_hub.storage.alerts import Alert

BOX = (0, 0), (2, 0), (2, 2), (0, 2)


def find_change_times(states, debounce_seconds=10, debouncer=None):
    """Return the seconds at which an alert opens or closes, given one state for each second."""
    debouncer = debouncer or AlertDebouncer([], 0)
    return [
        second
        for second, is_active in enumerate(states, 1)
        if debouncer.update_alerts(
            [AlertCondition("wait", "a", "b", is_active, debounce_seconds)], 1, second
        )
    ]


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([True] * 30 + [False] * 30, [10, 40]),
        ([True] * 9 + [False] * 30, []),
        ([True, False] * 100, []),
        ([True] * 10 + [False, True] * 100, [10]),
        ([True, True, True, False] * 10, [18]),
        ([True] * 10 + [None] * 99 + [False] * 10, [10, 119]),
    ],
    ids=["sustained", "brief", "oscillating", "oscillating once open", "mostly active", "unknown"],
)
def test_debouncer_delays_opening_and_closing(states, expected):
    assert find_change_times(states) == expected


@given(st.lists(st.sampled_from([True, True, False, False, None]), min_size=50), st.integers(0, 5))
def test_debouncer_separates_changes_by_debounce_time(states, debounce_seconds):
    assert all(
        b - a >= debounce_seconds
        for a, b in pairwise([0, *find_change_times(states, debounce_seconds)])
    )


def test_debouncer_keeps_restored_alert_and_closes_one_without_rule():
    open_alerts = [Alert(4, "wait", "a", "b", "", 0), Alert(5, "wait", "gone", "b", "", 0)]
    states = [None] * 5 + [True] * 20 + [False] * 10
    assert find_change_times(states, debouncer=AlertDebouncer(open_alerts, 5)) == [1, 35]
    assert [alert.end for alert in open_alerts] == [35, 1]


@pytest.mark.parametrize(
    ("rule", "region", "expected"),
    [
        (AlertRule("a", "q", wait_minutes=2), QueueSnapshot(1, 9, 121), True),
        (AlertRule("a", "q", wait_minutes=2), QueueSnapshot(1, 9, 119), False),
        (AlertRule("a", "q", wait_minutes=2), QueueSnapshot(1, 9, None), None),
        (AlertRule("a", "q", wait_minutes=2), QueueSnapshot(1, 0, 500), False),
        (AlertRule("a", "q", wait_minutes=2), QueueSnapshot(), None),
        (AlertRule("a", "z", density=2), ZoneSnapshot(1, 9), True),
        (AlertRule("a", "z", density=2), ZoneSnapshot(1, 8), False),
        (AlertRule("a", "floor", people=5), AreaSnapshot(0.2, 6), True),
        (AlertRule("a", "floor", people=5), AreaSnapshot(0.2, 1), None),
        (AlertRule("a", "floor", people=0), AreaSnapshot(1, 0), False),
    ],
)
def test_limit_is_unknown_for_missing_value_or_low_coverage(rule, region, expected):
    settings = SiteSettings(
        zone=(Region("z", BOX),), queue=(QueueRegion("q", BOX, BOX[:2]),), alert=(rule,)
    )
    snapshot = LiveSnapshot(0, {}, {"z": region}, {"q": region}, {"floor": region}, {}, [])
    (condition,) = LimitEvaluator(settings).evaluate_conditions(snapshot)
    assert condition.is_active is expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"alert": [{"name": "a", "place": "x", "people": 1}]}, "no queue or zone or area"),
        ({"alert": [{"name": "a", "place": "floor", "people": 1}]}, "a name in both zone and area"),
        ({"alert": [{"name": "a", "place": "floor", "wait_minutes": 1}]}, "is no queue"),
        ({"alert": [{"name": "a", "place": "floor"}]}, "set exactly one of"),
        ({"mqtt": {"host": "mqtt://broker:1883"}}, "is not a valid host"),
        ({"mqtt": {"host": "broker", "topic": "a/#"}}, "must not contain"),
        (
            {"webhook": [{"name": "a", "url": "file:///a", "secret": "s" * 16}]},
            "`url` must be like",
        ),
        ({"hub": {"web_host": "hub.local"}}, "is not an IP address"),
        ({"hub": {"certificate": "a.pem"}}, "together"),
    ],
)
def test_settings_reject_invalid_alerts_and_outputs(values, message):
    with pytest.raises(InputError, match=message):
        settings_file.parse_settings(
            {"zone": [{"name": "floor", "outline": BOX}], **values}, SiteSettings
        )
