"""The schema and validation of site.toml.

The encoded field names are its keys, and also keys in the API and in floorflow.db.
"""

import ipaddress
import math
import re
import socket
import zoneinfo
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
import shapely
from msgspec import Meta

from floorflow_common import settings_file
from floorflow_common.protocol import VIEW_CELL_METERS, VIEW_SIDE_CELLS
from floorflow_common.settings_file import (
    DeviceName,
    DisplayName,
    HexKey,
    SettingsSection,
    TcpAddress,
    validate_unique,
)

from .exits import trace_exit
from .geometry import Pose
from .grid import Grid

# The distance from a camera to a corner of its visibility mask.
MAX_VIEW_DISTANCE_METERS = VIEW_CELL_METERS * VIEW_SIDE_CELLS / 2**0.5
MAX_MASK_VERTEX_COUNT = 5000  # In all masks together, so that a node's masks fit in one message.
MAX_PERIOD_SECONDS = 43200  # Maps store seconds as uint16.
WHOLE_FLOOR_AREA_NAME = "floor"  # The only area of a site that defines none.

CoordinateMeters = Annotated[float, Meta(ge=-1e7, le=1e7)]
PlanPosition = tuple[CoordinateMeters, CoordinateMeters]
TABLE_LENGTH_LIMIT = Meta(max_length=1000)
DebounceSeconds = Annotated[float, Meta(ge=0, le=86400)]
BoundedText = Annotated[str, Meta(max_length=1000)]


class SiteCameraSettings(SettingsSection, frozen=True):
    """A camera of a node, with its pose on the plan or the constraints for calibrating it."""

    name: DeviceName
    x: CoordinateMeters | None = None
    y: CoordinateMeters | None = None
    heading: Annotated[float, Meta(ge=-360, le=360)] | None = None
    # Known points: x and y in the camera's floor coordinates, then x and y on the plan.
    points: Annotated[
        tuple[tuple[CoordinateMeters, CoordinateMeters, CoordinateMeters, CoordinateMeters], ...],
        Meta(max_length=100),
    ] = ()
    sent_as: DeviceName | None = None  # Its name in node.toml, if that differs from `name`.

    def __post_init__(self) -> None:
        if (self.x is None) != (self.y is None) or (self.x is None and self.heading is not None):
            raise ValueError(
                f"`x` and `y` must be set together, and `heading` requires both; "
                f"got x={self.x}, y={self.y}, heading={self.heading}"
            )
        if self.points and self.heading is not None:
            raise ValueError("`heading` and `points` are mutually exclusive; remove one")

    @property
    def pose(self) -> Pose | None:
        """The manually configured pose, or None unless `x`, `y` and `heading` are all set."""
        if self.x is None or self.y is None or self.heading is None:
            return None
        return Pose(self.x, self.y, self.heading)


class SiteNodeSettings(SettingsSection, frozen=True):
    """An enrolled node, its public key and its cameras."""

    name: DeviceName
    key: HexKey
    camera: tuple[SiteCameraSettings, ...] = ()
    replaces: HexKey | None = None  # The earlier key, whose cameras' calibration this node keeps.

    def __post_init__(self) -> None:
        validate_unique("camera name", [camera.name for camera in self.camera])
        validate_unique(
            "camera name or `sent_as`", [camera.sent_as or camera.name for camera in self.camera]
        )

    @property
    def cameras_by_sent_name(self) -> dict[str, SiteCameraSettings]:
        """The cameras by each name that the node may send. `sent_as` takes precedence."""
        return {camera.name: camera for camera in self.camera} | {
            camera.sent_as: camera for camera in self.camera if camera.sent_as
        }


class Region(SettingsSection, frozen=True):
    """A named polygon on the plan."""

    name: DisplayName
    outline: Annotated[tuple[PlanPosition, ...], Meta(min_length=3, max_length=1000)]

    def __post_init__(self) -> None:
        if not self.polygon.is_valid:
            raise ValueError("the outline crosses itself or is flat; list its corners in order")

    @property
    def polygon(self) -> shapely.Polygon:
        return shapely.Polygon(self.outline)

    @property
    def vertices(self) -> tuple[PlanPosition, ...]:
        return self.outline


class CountingLine(SettingsSection, frozen=True):
    """A line at which crossings are counted.

    Seen from the first end toward the second, a crossing to the left counts as "in", or one to the
    right if `swapped`. A hub keeps the direction of a line that is redrawn from its other end.
    Changing `swapped` swaps "in" and "out" in the line's whole history.
    """

    name: DisplayName
    ends: tuple[PlanPosition, PlanPosition]
    swapped: bool | None = None

    def __post_init__(self) -> None:
        if math.dist(*self.ends) < 0.01:
            raise ValueError(
                f"`ends` {self.ends} are the same point; move them at least 0.01 m apart"
            )

    @property
    def vertices(self) -> tuple[PlanPosition, ...]:
        """The ends, in the order for which "in" is to the left."""
        return self.ends[::-1] if self.swapped else self.ends


class QueueRegion(Region, frozen=True):
    """A queue: its polygon, its exits and its service-level target.

    An exit is the shorter part of the outline between two points. Served people cross one.
    """

    exit: tuple[PlanPosition, PlanPosition]
    target_minutes: Annotated[float, Meta(gt=0, le=1440)] = 10
    target_share: Annotated[float, Meta(gt=0, le=1)] = 0.95
    other_exits: Annotated[tuple[tuple[PlanPosition, PlanPosition], ...], Meta(max_length=100)] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.trace_exits()

    def trace_exits(self) -> shapely.MultiLineString:
        """Return the parts of the outline that are exits. Raise ValueError for an invalid one."""
        return shapely.MultiLineString(
            [trace_exit(self.outline, ends) for ends in (self.exit, *self.other_exits)]
        )


class HubSettings(SettingsSection, frozen=True):
    """The hub's listening addresses, data directory and TLS settings."""

    listen: TcpAddress = "tcp://*:5720"
    data: str = "hub-data"
    web_host: str = "127.0.0.1"
    web_port: Annotated[int, Meta(ge=0, le=65535)] = 8720
    certificate: str | None = None
    certificate_key: str | None = None
    proxies: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for address in (self.web_host, *self.proxies):
            try:
                ipaddress.ip_address(address)
            except ValueError:
                raise ValueError(
                    f"{address!r} in `web_host` or `proxies` is not an IP address; "
                    "use 0.0.0.0 to listen on all interfaces"
                ) from None
        if bool(self.certificate) != bool(self.certificate_key):
            raise ValueError("`certificate` and `certificate_key` must be set together")

    @property
    def is_tls_enabled(self) -> bool:
        """True with a certificate, or on a non-loopback address that is not behind a proxy."""
        is_loopback = ipaddress.ip_address(self.web_host).is_loopback
        return bool(self.certificate) or not (is_loopback or self.proxies)

    def build_url(self, port: int) -> str:
        """Return the web server's URL, with this machine's host name for a wildcard `web_host`."""
        is_wildcard = ipaddress.ip_address(self.web_host).is_unspecified
        host = socket.gethostname() if is_wildcard else self.web_host
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"{'https' if self.is_tls_enabled else 'http'}://{authority}"


class AlertRule(SettingsSection, frozen=True):
    """An alert that opens when one metric of a queue, zone or area stays above a threshold."""

    name: DisplayName
    place: DisplayName
    wait_minutes: Annotated[float, Meta(gt=0, le=1440)] | None = None
    people: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    density: Annotated[float, Meta(gt=0, le=100)] | None = None
    hold: DebounceSeconds = 60

    def __post_init__(self) -> None:
        if [self.wait_minutes, self.people, self.density].count(None) != 2:
            raise ValueError("set exactly one of `wait_minutes`, `people` and `density`")


class MqttSettings(SettingsSection, frozen=True):
    """The connection to an MQTT broker."""

    host: Annotated[str, Meta(min_length=1, max_length=253)]
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    tls: bool = False
    ca: BoundedText | None = None
    username: BoundedText | None = None
    password: BoundedText | None = None
    topic: DisplayName | None = None
    discovery: bool = True

    def __post_init__(self) -> None:
        _validate_host(self.host)
        if self.topic and (set(self.topic) & set("+#$") or not self.topic.isprintable()):
            raise ValueError(
                f"`topic` {self.topic!r} must not contain +, #, $ or unprintable characters"
            )
        if self.ca and not self.tls:
            raise ValueError("`ca` requires tls = true")
        if self.password and not self.username:
            raise ValueError("`password` requires `username`")


class WebhookSettings(SettingsSection, frozen=True):
    """A webhook's URL and the secret that signs its requests."""

    name: DisplayName
    url: Annotated[str, Meta(max_length=2000)]
    secret: Annotated[str, Meta(min_length=16, max_length=200)]

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        is_plain_url = re.fullmatch("[!-~]+", self.url) and "@" not in parts.netloc
        if not (is_plain_url and parts.scheme in ("http", "https") and parts.port != 0):
            # The value is left out of the message, since it may contain credentials.
            raise ValueError(
                "`url` must be like https://example.org/hook, with no credentials or spaces"
            )
        _validate_host(parts.hostname or "")


def _validate_host(host: str) -> None:
    """Raise ValueError unless `host` has the syntax of a DNS name or an IP address."""
    if not re.fullmatch(
        r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[\da-fA-F:]*:[\da-fA-F:]*", host, re.ASCII
    ):
        raise ValueError(f"{host!r} is not a valid host; use only a DNS name or an IP address")


class AnalysisSettings(SettingsSection, frozen=True):
    """The schedule and method of pattern analysis. Only "paper" uses `p`, `gamma` and `nsi`."""

    every_hours: Annotated[float, Meta(gt=0, le=24 * 366)] = 24
    days: Annotated[int, Meta(ge=1, le=366)] = 28
    method: Literal["default", "paper"] = "default"
    p: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    gamma: Annotated[int, Meta(ge=1, le=200)] | None = None
    nsi: Annotated[float, Meta(gt=0, le=1)] = 0.93


class BehaviourSettings(SettingsSection, frozen=True):
    """The size of the self-organizing map of zones, and the rule that labels valence."""

    rows: Annotated[int, Meta(ge=2, le=20)] = 10
    columns: Annotated[int, Meta(ge=2, le=20)] = 10
    valence: bool = False
    purpose: BoundedText = ""
    # Valence thresholds, as fractions of the baseline journey's duration and length.
    quicker: Annotated[float, Meta(gt=0, le=0.5)] = 0.11
    slower: Annotated[float, Meta(gt=0, le=3)] = 0.5
    longer: Annotated[float, Meta(gt=0, le=3)] = 0.3

    def __post_init__(self) -> None:
        if self.valence and not self.purpose.strip():
            raise ValueError("valence needs a `purpose` that says why; see docs/guide/operate.md")


class RetentionSettings(SettingsSection, frozen=True):
    """Retention times, the backup schedule and the minimum free disk space."""

    points_hours: Annotated[float, Meta(ge=3, le=24 * 30)] = 24
    maps_days: Annotated[int, Meta(ge=1, le=36600)] = 400
    figures_days: Annotated[int, Meta(ge=1, le=36600)] = 1100
    backup_hours: Annotated[float, Meta(ge=0.1, le=24 * 366)] = 6
    backups: Annotated[int, Meta(ge=1, le=1000)] = 2
    free_mb: Annotated[int, Meta(ge=0, le=1 << 40)] = 1000


class SiteSettings(SettingsSection, frozen=True):
    """The contents of site.toml."""

    name: Annotated[str, Meta(max_length=200)] = "floorflow"
    timezone: str = "UTC"
    cell: Annotated[float, Meta(ge=0.05, le=50)] = 0.5
    period: Annotated[int, Meta(ge=1, le=MAX_PERIOD_SECONDS)] = 300
    hub: HubSettings = HubSettings()
    analysis: AnalysisSettings = AnalysisSettings()
    behaviour: BehaviourSettings = BehaviourSettings()
    keep: RetentionSettings = RetentionSettings()
    area: tuple[Region, ...] = ()
    zone: Annotated[tuple[Region, ...], TABLE_LENGTH_LIMIT] = ()
    line: Annotated[tuple[CountingLine, ...], TABLE_LENGTH_LIMIT] = ()
    queue: Annotated[tuple[QueueRegion, ...], TABLE_LENGTH_LIMIT] = ()
    mask: Annotated[tuple[Region, ...], TABLE_LENGTH_LIMIT] = ()
    node: tuple[SiteNodeSettings, ...] = ()
    camera_hold: DebounceSeconds = 60
    alert: Annotated[tuple[AlertRule, ...], TABLE_LENGTH_LIMIT] = ()
    mqtt: MqttSettings | None = None
    webhook: Annotated[tuple[WebhookSettings, ...], Meta(max_length=20)] = ()

    def __post_init__(self) -> None:
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except KeyError, ValueError, OSError:
            raise ValueError(
                f"timezone {self.timezone!r} is unknown; use an IANA name like Europe/Lisbon"
            ) from None
        for table, entries in self.get_tables().items():
            validate_unique(f"{table} name", [entry.name for entry in entries])
        if (vertex_count := sum(len(mask.outline) for mask in self.mask)) > MAX_MASK_VERTEX_COUNT:
            raise ValueError(
                f"the masks have {vertex_count} corners; "
                f"simplify them to at most {MAX_MASK_VERTEX_COUNT}"
            )
        validate_unique("node key", [node.key.lower() for node in self.node])
        for rule in self.alert:
            self.get_alert_region_type(rule)
        self.validate_grid_size(
            [
                (camera.x, camera.y)
                for camera in self.cameras.values()
                if camera.x is not None and camera.y is not None
            ]
        )

    def get_tables(
        self,
    ) -> dict[
        str, Sequence[Region | CountingLine | SiteNodeSettings | AlertRule | WebhookSettings]
    ]:
        """Return the entries of each array of tables, by its key in site.toml."""
        return {
            "area": self.area,
            "zone": self.zone,
            "line": self.line,
            "queue": self.queue,
            "mask": self.mask,
            "node": self.node,
            "alert": self.alert,
            "webhook": self.webhook,
        }

    def get_alert_region_type(self, rule: AlertRule) -> Literal["queue", "zone", "area"]:
        """Return the type of the region that `rule.place` names, which must be unique.

        A wait rule applies only to queues. A density rule needs an outline, so it cannot apply to
        the implicit whole-floor area.
        """
        names_by_type: dict[Literal["queue", "zone", "area"], list[str]] = {
            "queue": [queue.name for queue in self.queue]
        }
        if rule.wait_minutes is None:
            names_by_type["zone"] = [zone.name for zone in self.zone]
            names_by_type["area"] = self.area_names if self.area or rule.density is None else []
        matches = [table for table, names in names_by_type.items() if rule.place in names]
        if len(matches) != 1:
            problem = (
                f"a name in both {' and '.join(matches)}"
                if matches
                else f"no {' or '.join(names_by_type)}"
            )
            raise ValueError(
                f"alert {rule.name!r} is about {rule.place!r}, which is {problem}; "
                "change the alert's `place`, or remove the alert"
            )
        return matches[0]

    def strip_feeds_and_alerts(self) -> SiteSettings:
        """Return a copy without alerts and feeds, which affect no metric and hold the secrets."""
        return msgspec.structs.replace(self, camera_hold=60, alert=(), mqtt=None, webhook=())

    def validate_grid_size(self, camera_positions: Sequence[tuple[float, float]]) -> None:
        """Raise InputError if an area's grid, or with no areas the cameras' grid, is too large.

        Otherwise the error would arise only after frames had been acknowledged.
        """
        polygons = [area.polygon for area in self.area]
        if not polygons and camera_positions:
            polygons = [
                shapely.multipoints(camera_positions).buffer(MAX_VIEW_DISTANCE_METERS + self.cell)
            ]
        for polygon in polygons:
            Grid.from_bounds(polygon.bounds, self.cell)

    @property
    def tzinfo(self) -> zoneinfo.ZoneInfo:
        return zoneinfo.ZoneInfo(self.timezone)

    @property
    def area_names(self) -> list[str]:
        return [area.name for area in self.area] or [WHOLE_FLOOR_AREA_NAME]

    def get_entry_names(self, table: str) -> list[str]:
        """Return the names in an array of tables, including the implicit whole-floor area."""
        if table == "area":
            return self.area_names
        return [entry.name for entry in self.get_tables()[table]]

    def get_area_outline(self, area_name: str) -> tuple[PlanPosition, ...]:
        """Return the outline of an area, which is empty for the whole floor or an unknown name."""
        return next((area.outline for area in self.area if area.name == area_name), ())

    def get_area_polygon(self, area_name: str) -> shapely.Polygon | None:
        """Return the polygon of an area, or None for the whole floor or an unknown name."""
        return next((area.polygon for area in self.area if area.name == area_name), None)

    @property
    def cameras(self) -> dict[str, SiteCameraSettings]:
        """The cameras of all nodes, by camera id."""
        return {
            format_camera_id(node.name, camera.name): camera
            for node in self.node
            for camera in node.camera
        }


def format_camera_id(node_name: str, camera_name: str) -> str:
    """Return the id that identifies a camera across the site."""
    return f"{node_name}/{camera_name}"


def load_site_settings(path: Path) -> SiteSettings:
    """Read and validate the site.toml at `path`."""
    return settings_file.load_settings(path, SiteSettings)
