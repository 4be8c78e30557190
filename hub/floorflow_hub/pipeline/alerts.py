"""Evaluates alert conditions, and debounces them into alerts that open and close."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from floorflow_hub.core.settings import AlertRule, SiteSettings
from floorflow_hub.inputs.nodes.health import CAMERA_PROBLEM_MESSAGES, CameraHealth
from floorflow_hub.storage.alerts import Alert, AlertType

from .snapshot import AreaSnapshot, LiveSnapshot, QueueSnapshot, ZoneSnapshot

MIN_CLEARING_COVERAGE = 0.5  # With less, a value under its limit leaves the condition unknown.
CROWD_ALERT_NAMES = {"running": "Running", "counterflow": "Counterflow", "stop": "Sudden stop"}
UNKNOWN_MESSAGE = "Unknown now"
CROWD_MESSAGES = {
    True: "The crowd departs from what was learned",
    False: "The crowd moves as usual",
    None: UNKNOWN_MESSAGE,
}

AlertKey = tuple[AlertType, str, str]  # Type, name and region name.


class AlertCondition(NamedTuple):
    """The instantaneous state of something that raises an alert if it persists."""

    alert_type: AlertType
    name: str
    region_name: str
    is_active: bool | None  # None if unknown.
    debounce_seconds: float = 0
    message: str = ""  # The present state, whether or not the condition is active.
    value: float | None = None  # Only an alert rule has these two.
    limit: float | None = None


class LimitEvaluator:
    """Compares the live metrics with the limits in the site's alert rules."""

    def __init__(self, settings: SiteSettings) -> None:
        self._rules = []
        regions_by_type = {"area": settings.area, "zone": settings.zone, "queue": settings.queue}
        for rule in settings.alert:
            region_type = settings.get_alert_region_type(rule)
            regions = (r for r in regions_by_type[region_type] if r.name == rule.place)
            self._rules.append((rule, region_type, sum(r.polygon.area for r in regions)))

    def evaluate_conditions(self, snapshot: LiveSnapshot) -> Iterator[AlertCondition]:
        """Yield one condition for each rule."""
        occupancies = snapshot.get_occupancies()
        for rule, region_type, square_meters in self._rules:
            yield _evaluate_rule(rule, occupancies[region_type][rule.place], square_meters)


def _evaluate_rule(
    rule: AlertRule, region: QueueSnapshot | ZoneSnapshot | AreaSnapshot, square_meters: float
) -> AlertCondition:
    """Compare a region's wait, density or number of people with the limit that `rule` sets."""
    alert_type: AlertType
    value: float | None = region.people
    is_stalled = False
    if rule.wait_minutes is not None and isinstance(region, QueueSnapshot):
        alert_type, limit, unit = "wait", rule.wait_minutes, "minutes' wait"
        if region.people != 0:  # An empty queue has no wait.
            value = None if region.predicted_wait is None else region.predicted_wait / 60
        # With nobody being served there is no prediction, but the wait is at least this long.
        if region.stalled_seconds and (is_stalled := region.stalled_seconds > 60 * limit):
            value = region.stalled_seconds / 60
    elif rule.density is not None:
        alert_type, limit, unit = "density", rule.density, "people a square metre"
        if region.people:
            value = region.people / square_meters
    else:
        alert_type, limit, unit = "occupancy", rule.people or 0, "people"
    is_active: bool | None = None
    if value is None:
        message = f"{UNKNOWN_MESSAGE}; the limit is {limit:g} {unit}"
    else:
        is_active = value > limit
        value = _round_beside_limit(value, limit, 2 if alert_type == "density" else 1)
        message = f"{value:g} {unit}, {'over' if is_active else 'within'} the limit of {limit:g}"
        if is_stalled:
            message = f"At least {message}, with nobody being served"
        if not is_active and region.coverage < MIN_CLEARING_COVERAGE:
            is_active = None
            message = f"At least {value:g} {unit}, mostly out of view; the limit is {limit:g}"
    return AlertCondition(
        alert_type, rule.name, rule.place, is_active, rule.hold, message, value, limit
    )


def _round_beside_limit(value: float, limit: float, min_digit_count: int) -> float:
    """Round `value` to the fewest decimals that keep it on the same side of `limit`."""
    candidates = (round(value, digit_count) for digit_count in range(min_digit_count, 5))
    return next((c for c in candidates if (c > limit) == (value > limit)), value)


def evaluate_camera_conditions(
    cameras: Iterable[CameraHealth], posed_cameras: Collection[str], debounce_seconds: float
) -> Iterator[AlertCondition]:
    """Yield a condition for each camera with a pose. The others are still being installed."""
    for camera in cameras:
        if camera.name in posed_cameras:
            problem = CAMERA_PROBLEM_MESSAGES.get(camera.state)
            is_active = None if camera.state == "aiming" else bool(problem)
            message = UNKNOWN_MESSAGE if is_active is None else f"It {problem or 'works again'}"
            yield AlertCondition(
                "camera", "Lost camera", camera.name, is_active, debounce_seconds, message
            )


def evaluate_crowd_conditions(snapshot: LiveSnapshot) -> Iterator[AlertCondition]:
    """Yield a condition for each area and anomaly type, which `AnomalyDebouncer` has debounced.

    An area without a trained model yields none, so that its open alerts close.
    """
    for area_name, crowd in snapshot.crowds.items():
        for anomaly_type, name in () if crowd.learning else CROWD_ALERT_NAMES.items():
            is_active = None if crowd.alerts is None else anomaly_type in crowd.alerts
            yield AlertCondition("crowd", name, area_name, is_active, 0, CROWD_MESSAGES[is_active])


def evaluate_rare_event_conditions(summaries: Mapping[str, str]) -> Iterator[AlertCondition]:
    """Yield an active condition for each area that has a recent event in `summaries`."""
    for area_name, summary in summaries.items():
        yield AlertCondition("rare", "Rare period", area_name, True, 0, summary)


def evaluate_analysis_condition(
    name: str, region_name: str, outcomes: Mapping[str, str | None], task: str
) -> AlertCondition:
    """Return the condition for `task`. `outcomes` has a failure's cause, or None for a success.

    It is unknown without an outcome, so that a restart does not close an open alert.
    """
    if task not in outcomes:
        return AlertCondition("analysis", name, region_name, None, 0, UNKNOWN_MESSAGE)
    cause = outcomes[task]
    message = f"Its results are not being updated: {cause}" if cause else "It works again"
    return AlertCondition("analysis", name, region_name, bool(cause), 0, message)


class AlertDebouncer:
    """Debounces each condition with an integrator that rises while active and falls while not.

    An alert opens when the level reaches `debounce_seconds` and closes when it returns to zero, so
    a brief dip neither closes an alert nor postpones one indefinitely. Unknown holds the level.
    """

    def __init__(self, open_alerts: Iterable[Alert], last_id: int) -> None:
        self.open_alerts: dict[AlertKey, Alert] = {
            (alert.kind, alert.name, alert.place): alert for alert in open_alerts
        }
        self._levels = dict.fromkeys(self.open_alerts, float("inf"))
        self._last_id = last_id

    def update_places(self, stored_alerts: Iterable[Alert]) -> None:
        """Give open alerts the place of their stored rows, so that a rename does not close them."""
        places = {alert.id: alert.place for alert in stored_alerts}
        levels = {alert.id: self._levels.pop(key) for key, alert in self.open_alerts.items()}
        for alert in self.open_alerts.values():
            alert.place = places.get(alert.id, alert.place)
        self.open_alerts = {(a.kind, a.name, a.place): a for a in self.open_alerts.values()}
        self._levels |= {key: levels[alert.id] for key, alert in self.open_alerts.items()}

    def update_alerts(
        self, conditions: Iterable[AlertCondition], elapsed_seconds: float, now: float
    ) -> list[Alert]:
        """Return the alerts that open or close. One that is absent from `conditions` closes.

        Each open alert takes the message, value and limit of its condition.
        """
        levels = {}
        changed_alerts = []
        for condition in conditions:
            alert_type, name, region_name, is_active, debounce_seconds, message, *_ = condition
            key = alert_type, name, region_name
            level = min(self._levels.get(key, 0), debounce_seconds)
            if is_active is not None:
                level += elapsed_seconds if is_active else -elapsed_seconds
            if is_active and level >= debounce_seconds and key not in self.open_alerts:
                self._last_id += 1
                self.open_alerts[key] = Alert(self._last_id, *key, message, now, None, message)
                changed_alerts.append(self.open_alerts[key])
            if alert := self.open_alerts.get(key):
                alert.text, alert.value, alert.limit = message, condition.value, condition.limit
            if is_active is not False or level > 0:
                levels[key] = level
        self._levels = levels
        for key in [key for key in self.open_alerts if key not in levels]:
            alert = self.open_alerts.pop(key)
            alert.end = max(now, alert.start)
            alert.text, alert.value, alert.limit = alert.opening_text, None, None
            changed_alerts.append(alert)
        return changed_alerts
