"""A hub in simulated time with cheap password hashes, for tests of access and auditing."""

from contextlib import contextmanager
from unittest.mock import patch

from floorflow_common.settings_file import parse_settings
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.web.auth import credentials
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.web import ApiClient, run_hub_in_thread

START_TIME = 1_798_797_600  # 2027-01-01 10:00 UTC.
SETTINGS = {
    "hub": {"listen": "tcp://127.0.0.1:*", "web_port": 0},
    "area": [{"name": "hall", "outline": [[0, 0], [9, 0], [9, 9]]}],
    "line": [{"name": "door", "ends": [[0, 0], [2, 0]]}],
    "node": [{"name": "gate", "key": "ab" * 32, "camera": [{"name": "east"}]}],
}


@contextmanager
def run_simulated_hub(config_directory):
    """Yield a client with the commands' key. Its `clock` is the hub's."""
    clock = SimulatedClock(START_TIME)
    settings = parse_settings(SETTINGS, SiteSettings, "setting")
    with (
        patch.object(credentials, "SCRYPT_PARAMETERS", bytes([4, 8, 1])),
        run_hub_in_thread(
            settings, config_directory, clock=clock, is_analysis_enabled=False
        ) as hub,
    ):
        admin = ApiClient.from_admin_key(hub.data_directory)
        admin.clock = clock
        yield admin


def create_link_token(admin, lifetime_seconds):
    """Return the token of a login link that expires by the hub's clock."""
    expires_at = int(admin.clock.get_utc_time()) + lifetime_seconds
    return credentials.create_link_token(credentials.load_web_key(admin.data_directory), expires_at)


def create_token_client(admin, name, **permissions):
    """Create an API token, and return a client that uses it."""
    token = admin.call_api("POST", "/access/token", {"name": name, **permissions})["token"]
    return ApiClient(admin.data_directory, token)
