"""The `enroll` command: register this node with a hub, using a single-use code."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from floorflow_common import keys, protocol, settings_file
from floorflow_common.errors import InputError
from floorflow_edge.settings import BoardProfile, NodeSettings, load_node_settings

from .connection import send_single_request

RESPONSE_TIMEOUT_SECONDS = 30.0
_FAILURE_MESSAGES = {
    "unknown key": "does not know this code, which is used or has expired; get a new one",
    "other hub": "did not give out this code; check --hub",
    None: "does not answer; check --hub, the network, and that floorflow-hub serve is running",
}


def enroll_node(
    config_path: Path,
    hub_address: str,
    code_text: str,
    sources: Sequence[str],
    board_path: Path | None = None,
) -> str:
    """Register this node's public key with the hub, write `config_path` and return the node's name.

    An existing file keeps its other settings, and its cameras unless `sources` is given.
    """
    code = keys.parse_enrollment_code(code_text)
    values = msgspec.to_builtins(load_node_settings(config_path)) if config_path.exists() else {}
    profile = (
        settings_file.load_settings(board_path, BoardProfile) if board_path else BoardProfile()
    )
    if not values:
        values = {"provider": profile.provider, "threads": profile.threads}
    if sources or "camera" not in values:
        values["camera"] = [
            {"name": str(index), "source": source, "fps": profile.fps}
            for index, source in enumerate(sources or ["realsense"])
        ]
    values |= {"hub": hub_address, "hub_key": code.hub_key}
    # Every local failure must occur before the request, which consumes the code.
    settings = settings_file.parse_settings(values, NodeSettings)
    public_key = keys.load_public_key(config_path.parent / settings.data)
    if not os.access(config_path.parent, os.W_OK):
        raise InputError(f"{config_path} cannot be written; run this as the user that owns it")
    request = protocol.EnrollmentRequest(key=public_key, cameras=len(settings.camera))
    response = _send_enrollment_request(hub_address, code, request)
    for camera, name in zip(values["camera"], response.cameras, strict=True):
        camera["name"] = name
    settings_file.save_settings(config_path, settings_file.parse_settings(values, NodeSettings))
    return response.node


def _send_enrollment_request(
    hub_address: str, code: keys.EnrollmentCode, request: protocol.EnrollmentRequest
) -> protocol.EnrollmentResponse:
    """Send `request` with the code's key. Raise InputError unless the hub accepts it."""
    reply = send_single_request(hub_address, *code, request, RESPONSE_TIMEOUT_SECONDS)
    if not isinstance(reply, bytes):
        raise InputError(f"the hub at {hub_address} {_FAILURE_MESSAGES[reply]}")
    try:
        response = protocol.decode_message(reply, protocol.EnrollmentResponse)
    except protocol.ProtocolError as error:
        raise InputError(str(error)) from None
    if response.refusal:
        raise InputError(response.refusal)
    return response
