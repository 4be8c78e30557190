"""Single-use codes that enroll a node in the site. They are held only in memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from floorflow_common import keys, protocol
from floorflow_common.errors import InputError
from floorflow_hub.core.clock import Clock
from floorflow_hub.core.settings_store import SettingsStore

log = logging.getLogger("floorflow.hub")

MAX_PENDING_INVITATIONS = 1000


class Invitation(msgspec.Struct):
    """An enrollment code, its lifetime in seconds, and the port that the hub listens on."""

    code: str
    seconds: int
    port: int


@dataclass
class _PendingInvitation:
    """What an unused code permits, and until when."""

    node_name: str
    is_replacement: bool
    expires_at: float  # Monotonic time.


class InvitationRegistry:
    """Issues enrollment codes, and adds the nodes that redeem them to the site's settings."""

    def __init__(
        self,
        settings_store: SettingsStore,
        hub_key: str,
        on_enrolled: Callable[[str, str], None],
        clock: Clock,
    ) -> None:
        """Call `on_enrolled(node_name, audit_action)` after each enrollment."""
        self._settings_store = settings_store
        self._hub_key = hub_key
        self._on_enrolled = on_enrolled
        self._clock = clock
        self._pending: dict[bytes, _PendingInvitation] = {}  # By the code's Z85 public key.

    def create_invitation(self, node_name: str, ttl_seconds: float, *, is_replacement: bool) -> str:
        """Return a new code for `node_name`, and revoke any earlier code for that name."""
        is_enrolled = any(node.name == node_name for node in self._settings_store.settings.node)
        if is_replacement != is_enrolled:
            raise InputError(
                f"there is no node {node_name!r} to replace; enrol it instead"
                if is_replacement
                else f"node {node_name!r} is enrolled already; replace it, or give another name"
            )
        other_invitations = {
            key: invitation
            for key, invitation in self._pending.items()
            if invitation.node_name != node_name and self.is_invited(key)
        }
        if len(other_invitations) >= MAX_PENDING_INVITATIONS:
            raise InputError(
                f"the limit of {MAX_PENDING_INVITATIONS} unused codes is reached; "
                "use them or let them expire"
            )
        code = keys.generate_enrollment_code(self._hub_key)
        public_key = keys.derive_public_key(keys.parse_enrollment_code(code).secret_key)
        self._pending = other_invitations | {
            keys.encode_z85_key(public_key): _PendingInvitation(
                node_name, is_replacement, self._clock.get_monotonic_time() + ttl_seconds
            )
        }
        return code

    def is_invited(self, key: bytes) -> bool:
        """Return whether `key` is the Z85 public key of an unused, unexpired code."""
        invitation = self._pending.get(key)
        return invitation is not None and self._clock.get_monotonic_time() < invitation.expires_at

    def handle_enrollment(self, key: bytes, payload: bytes) -> protocol.EnrollmentResponse:
        """Enroll the sender and consume its code. A rejected request leaves the code valid."""
        invitation = self._pending[key]
        audit_action = ""

        def register_node(raw_settings: dict[str, Any]) -> None:
            """Apply the request, and record what it did to the current site.toml."""
            nonlocal audit_action
            audit_action = _add_or_replace_node(raw_settings, invitation, request)

        try:
            request = protocol.decode_message(payload, protocol.EnrollmentRequest)
            self._settings_store.update_settings(register_node)
        except (protocol.ProtocolError, InputError) as error:
            return protocol.EnrollmentResponse(refusal=str(error)[:300])
        del self._pending[key]
        name = invitation.node_name
        log.info("node %s is enrolled", name)
        self._on_enrolled(name, audit_action)
        (node,) = (node for node in self._settings_store.settings.node if node.name == name)
        return protocol.EnrollmentResponse(
            node=name, cameras=[camera.sent_as or camera.name for camera in node.camera]
        )


def _add_or_replace_node(
    raw_settings: dict[str, Any],
    invitation: _PendingInvitation,
    request: protocol.EnrollmentRequest,
) -> str:
    """Add the node to `raw_settings` in place, or change the key of the node that it replaces.

    A replacement keeps the camera names, and therefore their poses and history. If the node was
    deleted after its code was issued, it is added as new. Returns the action for the audit log.
    """
    name = invitation.node_name
    nodes = raw_settings.get("node", ())
    existing_node = next((node for node in nodes if node["name"] == name), None)
    if existing_node and invitation.is_replacement:
        if (camera_count := len(existing_node.get("camera", ()))) != request.cameras:
            raise InputError(
                f"node {name!r} has {camera_count} cameras, but its replacement has "
                f"{request.cameras}; give --source for each"
            )
        existing_node |= {"key": request.key, "replaces": existing_node["key"]}
        return "replace node"
    camera_names = [name] if request.cameras == 1 else map(str, range(1, request.cameras + 1))
    cameras = [{"name": camera_name} for camera_name in camera_names]
    raw_settings["node"] = [*nodes, {"name": name, "key": request.key, "camera": cameras}]
    return "enrol node"
