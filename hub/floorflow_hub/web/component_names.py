"""The public names of the OpenAPI components, which generated clients use as type names.

The field names of these classes are the API's JSON keys. To rename a field, keep its key with
`msgspec.field(name=...)`.
"""

import json
import re
from typing import Any

from floorflow_hub.analytics.behaviour.origin_destination import RouteMetrics
from floorflow_hub.analytics.behaviour.snapshot import CrowdSnapshot, StateTransition, ZoneForecast
from floorflow_hub.analytics.calibration.pose_graph import CalibrationResult, CameraPairResidual
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import (
    AlertRule,
    CountingLine,
    MqttSettings,
    QueueRegion,
    Region,
    SiteCameraSettings,
    WebhookSettings,
)
from floorflow_hub.inputs.nodes.enrollment import Invitation
from floorflow_hub.inputs.nodes.health import CameraHealth
from floorflow_hub.outputs.graphics.calendar import CalendarDay, PeriodRun
from floorflow_hub.outputs.status import CameraDisagreement, DiskStatus, HubStatus, MqttStatus
from floorflow_hub.outputs.webhooks import WebhookStatus
from floorflow_hub.pipeline.snapshot import (
    AreaSnapshot,
    LineSnapshot,
    PeriodLabel,
    QueueSnapshot,
    ZoneSnapshot,
)
from floorflow_hub.service.calibration_job import CalibrationJobStatus
from floorflow_hub.storage.access import AuditEntry, Principal
from floorflow_hub.storage.alerts import Alert
from floorflow_hub.storage.edits import Expect, Note, Relabel, Relearn, Rename, Rollback
from floorflow_hub.storage.floor_plan import PlanFrame, PlanMetadata
from floorflow_hub.storage.merge import MergeSummary
from floorflow_hub.storage.patterns import RareEventRecord

from .api.access import (
    ExportAuditRequest,
    PasswordChangeRequest,
    PrincipalRequest,
    PrincipalsResponse,
    TokenResponse,
    UserRequest,
)
from .api.behaviour import RouteResponse, RoutesResponse
from .api.cameras import (
    AimingRequest,
    CalibrationRequest,
    CalibrationResponse,
    CameraResponse,
    InvitationRequest,
)
from .api.feeds import FeedsResponse, WebhookTestResponse
from .api.imports import ImportRequest
from .api.live import PositionsResponse, SnapshotResponse
from .api.metrics import MetricPageResponse
from .api.patterns import MapImage, MapResponse, PatternResponse
from .api.routing import ErrorResponse
from .api.site import SiteResponse, SiteUpdateRequest
from .api.tallies import TallyRequest, TallyResponse

COMPONENT_NAMES: dict[type, str] = {
    AimingRequest: "Aiming",
    Alert: "Alert",
    AreaSnapshot: "AreaNow",
    ImportRequest: "Batch",
    MqttStatus: "BrokerState",
    CalibrationResult: "Calibration",
    CalibrationResponse: "Calibrations",
    SiteCameraSettings: "Camera",
    CameraHealth: "CameraHealth",
    TallyResponse: "Check",
    PatternResponse: "Configuration",
    CrowdSnapshot: "CrowdNow",
    CalendarDay: "Day",
    CameraDisagreement: "Disagreement",
    DiskStatus: "Disk",
    AuditEntry: "Entry",
    Expect: "Expect",
    ExportAuditRequest: "Exported",
    SiteResponse: "Floor",
    PlanFrame: "Frame",
    PrincipalRequest: "Holder",
    PrincipalsResponse: "Holders",
    Invitation: "Invitation",
    InvitationRequest: "Invitee",
    PeriodLabel: "Judged",
    AlertRule: "Limit",
    CountingLine: "Line",
    LineSnapshot: "LineNow",
    MapImage: "Map",
    MapResponse: "Maps",
    MergeSummary: "Merged",
    CameraResponse: "Mounted",
    MqttSettings: "Mqtt",
    SiteUpdateRequest: "Naming",
    PasswordChangeRequest: "NewPassword",
    StateTransition: "NextState",
    Note: "Note",
    SnapshotResponse: "Now",
    PlanMetadata: "Plan",
    PositionsResponse: "Points",
    Pose: "Pose",
    ErrorResponse: "Problem",
    QueueRegion: "Queue",
    QueueSnapshot: "QueueNow",
    RareEventRecord: "RareEvent",
    FeedsResponse: "Receivers",
    Region: "Region",
    Relabel: "Relabel",
    Relearn: "Relearn",
    Rename: "Rename",
    CameraPairResidual: "Residual",
    Principal: "Rights",
    Rollback: "Rollback",
    RouteResponse: "Route",
    RoutesResponse: "Routes",
    MetricPageResponse: "Rows",
    CalibrationJobStatus: "Run",
    HubStatus: "Status",
    PeriodRun: "Stretch",
    TallyRequest: "Tally",
    TokenResponse: "Token",
    RouteMetrics: "Traffic",
    WebhookTestResponse: "Trial",
    UserRequest: "User",
    CalibrationRequest: "Walk",
    WebhookSettings: "Webhook",
    WebhookStatus: "WebhookState",
    ZoneForecast: "ZoneAhead",
    ZoneSnapshot: "ZoneNow",
}


def apply_component_names(document: dict[str, Any]) -> dict[str, Any]:
    """Return an OpenAPI `document` with the class names in it replaced by `COMPONENT_NAMES`."""
    public_names = {cls.__name__: name for cls, name in COMPONENT_NAMES.items()}
    text = re.sub(
        r'(?<="#/components/schemas/)\w+(?=")',
        lambda match: public_names.get(match[0], match[0]),
        json.dumps(document),
    )
    renamed: dict[str, Any] = json.loads(text)
    schemas = {}
    for class_name, schema in renamed["components"]["schemas"].items():
        name = public_names.get(class_name, class_name)
        schemas[name] = schema | {"title": name}
    renamed["components"]["schemas"] = schemas
    return renamed
