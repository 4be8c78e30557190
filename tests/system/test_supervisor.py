"""A running hub with unusable settings, a certificate to renew, or an unwritable disk."""

import hashlib
import shutil
import socket
import ssl
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta

import msgspec
import pytest

from floorflow_common import settings_file, sqlite_connections
from floorflow_common.errors import DiskError
from floorflow_hub import application
from floorflow_hub.core.settings import (
    BehaviourSettings,
    HubSettings,
    MqttSettings,
    Region,
    RetentionSettings,
    WebhookSettings,
    load_site_settings,
)
from floorflow_hub.service.disk_recovery import RETRY_INTERVAL_SECONDS
from floorflow_hub.service.problem_monitor import CHECK_INTERVAL_SECONDS
from floorflow_hub.supervisor import HubSupervisor
from floorflow_hub.web import client, tls
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.processes import find_free_port
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.commands import wait_until
from support.disks import fail_file_writes
from support.lanes import SIMULATED_START_TIME, deliver_lane_frames, open_simulated_node
from support.web import SteppingAdminClient

TALLY = {
    "line": "line 0.0",
    "start": "2023-11-14T22:00:00Z",
    "end": "2023-11-14T22:05:00Z",
    "inward": 1,
    "outward": 2,
}


class SupervisedSite:
    """A site.toml, and the supervisor of its hub in simulated time."""

    def __init__(self, directory):
        self.directory = directory
        self.settings_path = directory / "site.toml"
        self.clock = SimulatedClock(SIMULATED_START_TIME)
        settings_file.create_settings_file(
            self.settings_path, build_lane_settings(directory, 1, 60)
        )

    @property
    def hub(self):
        return self.supervisor.hub

    @contextmanager
    def run_hub(self):
        """Open the hub for the duration of the block."""
        self.supervisor = HubSupervisor(self.settings_path, self.clock, is_analysis_enabled=False)
        with closing(self.supervisor):
            yield

    def run_checks(self):
        """Run the hub for long enough to notice and apply any change."""
        for _ in range(4):
            self.clock.advance_time(CHECK_INTERVAL_SECONDS)
            self.supervisor.run_iteration()

    def edit_settings(self, **changes):
        """Replace top-level values in site.toml, as a text editor would."""
        settings = msgspec.structs.replace(load_site_settings(self.settings_path), **changes)
        settings_file.save_settings(self.settings_path, settings)

    def edit_hub_settings(self, **changes):
        """Replace values in the [hub] table."""
        hub_settings = load_site_settings(self.settings_path).hub
        self.edit_settings(hub=msgspec.structs.replace(hub_settings, **changes))

    def fetch_json(self, path):
        """GET an API path."""
        return SteppingAdminClient(self.hub).get_json(path)

    def fetch_problems(self):
        """Run the checks, and return the problems in /health."""
        self.run_checks()
        return self.fetch_json("/health")["problems"]

    def fetch_manual_edits(self):
        """Run the checks, and return the details of the audited manual edits, oldest first."""
        self.run_checks()
        entries = self.fetch_json("/audit")[::-1]
        return [entry["detail"] for entry in entries if entry["action"] == "edit settings file"]

    def fetch_fingerprint(self):
        """Return the fingerprint of the certificate that the web port presents."""
        addresses = client.read_server_addresses(self.hub.data_directory)
        port = int(addresses.url.rpartition(":")[2])
        pem = ssl.get_server_certificate(("127.0.0.2", port), timeout=30)
        fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()
        assert addresses.fingerprint == fingerprint
        return fingerprint


@pytest.fixture
def site(tmp_path):
    """A site whose hub has not started."""
    return SupervisedSite(tmp_path)


def test_hub_keeps_running_and_reports_cause_when_hub_settings_are_unusable(site):
    with socket.create_server(("127.0.0.1", 0)) as listener, site.run_hub():
        port = listener.getsockname()[1]
        hub = site.hub
        valid_settings = hub.pipeline.settings.hub
        for changes, expected_text in (
            ({"certificate": "absent.pem", "certificate_key": "absent.pem"}, "absent.pem"),
            ({"certificate": "site.toml", "certificate_key": "site.toml"}, "no certificate"),
            ({"web_port": port}, f"web port {port} cannot be used"),
            ({"listen": f"tcp://127.0.0.1:{port}"}, "Address already in use"),
            ({"data": "hub-dta"}, "hub-dta has no secret.key"),
        ):
            site.edit_settings(hub=msgspec.structs.replace(valid_settings, **changes))
            assert expected_text in site.fetch_problems()["hub"]
        assert not (site.directory / "hub-dta").exists()
        site.edit_settings(hub=valid_settings)
        assert site.fetch_problems() == {}
        assert site.hub is hub

        site.edit_hub_settings(web_port=port)
        assert "hub" in site.fetch_problems()
        listener.close()
        assert site.fetch_problems() == {}
        assert client.read_server_addresses(hub.data_directory).own_port == port


def test_hub_reopens_with_previous_values_when_new_ones_fail_only_on_opening(site):
    port = find_free_port()
    site.edit_hub_settings(listen=f"tcp://127.0.0.1:{port}")
    with site.run_hub():
        site.edit_hub_settings(web_port=port)  # The hub's own port, which passes validation.
        assert f"web port {port} cannot be used" in site.fetch_problems()["hub"]
        hub = site.hub
        assert "hub" in site.fetch_problems()
        assert (site.hub, hub.node_server.port) == (hub, port)


def test_hub_audits_manual_edits_without_secrets_and_reports_broken_file(site):
    webhook = WebhookSettings("hook", "http://127.0.0.1:1/private-path", "the first long secret")
    with site.run_hub():
        SteppingAdminClient(site.hub).call_api("DELETE", "/setup/line", name="line 0.0")
        site.edit_settings(
            keep=RetentionSettings(maps_days=90),
            behaviour=BehaviourSettings(valence=True, purpose="Trial"),
            webhook=(webhook,),
        )
        assert site.fetch_manual_edits() == [
            'behaviour.valence: false to true; behaviour.purpose: "" to "Trial"; '
            'keep.maps_days: 400 to 90; webhook "hook" added (host 127.0.0.1)'
        ]
        site.edit_settings(mask=(Region("desk", ((0.0, 0.0), (1.0, 0.0), (1.0, 1.0))),))
        SteppingAdminClient(site.hub).call_api("DELETE", "/setup/line", name="line 0.1")
        assert site.fetch_manual_edits()[1:] == [
            'mask "desk" added ([[0.0,0.0],[1.0,0.0],[1.0,1.0]])'
        ]
        valid_text = site.settings_path.read_text()
        site.settings_path.write_text("[[node")
        assert "is not valid TOML" in site.fetch_problems()["settings"]
        site.settings_path.write_text(valid_text)
        assert site.fetch_problems() == {}
    site.edit_settings(
        mask=(),
        mqtt=MqttSettings("127.0.0.1", 1, username="user", password="the broker's password"),
        webhook=(WebhookSettings("hook", "http://127.0.0.2:1/other", "the second long secret"),),
    )
    for _ in range(2):
        with site.run_hub():
            assert site.fetch_manual_edits()[2:] == [
                'found at start-up: mask "desk" removed; mqtt added (host 127.0.0.1); '
                'webhook "hook" url changed, host 127.0.0.1 to 127.0.0.2; '
                'webhook "hook" secret changed'
            ]


def test_hub_renews_self_signed_certificate_in_place(site, monkeypatch):
    monkeypatch.setattr(HubSettings, "is_tls_enabled", True)
    monkeypatch.setattr(tls, "CERTIFICATE_LIFETIME", timedelta(days=100))
    site.edit_hub_settings(web_host="127.0.0.2")
    with site.run_hub():
        hub = site.hub
        old_fingerprint = site.fetch_fingerprint()
        site.run_checks()
        assert site.fetch_fingerprint() == old_fingerprint
        monkeypatch.setattr(tls, "CERTIFICATE_LIFETIME", timedelta(days=820))
        monkeypatch.setattr(tls, "RENEWAL_MARGIN", timedelta(days=101))
        site.run_checks()
        new_fingerprint = site.fetch_fingerprint()
        assert (site.hub, new_fingerprint != old_fingerprint) == (hub, True)
    with site.run_hub():
        assert site.fetch_fingerprint() == new_fingerprint


def test_hub_loads_renewed_certificate_and_keeps_previous_one_while_files_are_invalid(site):
    first, second = (
        tls.ServerCertificate(HubSettings(data=name), site.directory) for name in ("a", "b")
    )
    site.edit_hub_settings(
        web_host="127.0.0.2", certificate="a/web.pem", certificate_key="a/web.pem"
    )
    with site.run_hub():
        first.certificate_path.write_text("partly written")
        assert "previous certificate is in use" in site.fetch_problems()["certificate"]
        assert site.fetch_fingerprint() == first.fingerprint
        shutil.copy(second.certificate_path, first.certificate_path)
        assert site.fetch_problems() == {}
        assert site.fetch_fingerprint() == second.fingerprint


@pytest.mark.parametrize("state", ["clean", "crashed", "large", "new settings", "no databases"])
def test_hub_starts_counts_live_and_recovers_when_disk_is_unwritable(site, monkeypatch, state):
    data_directory = site.directory / "hub-data"
    with site.run_hub():
        SteppingAdminClient(site.hub).call_api("POST", "/tallies", TALLY)
        site.hub.close()  # Waits for the first backup.
        crashed_directory = shutil.copytree(data_directory, site.directory / "crashed")
    if state == "crashed":
        shutil.rmtree(data_directory)
        crashed_directory.rename(data_directory)
    elif state == "large":
        monkeypatch.setattr(sqlite_connections, "MAX_MEMORY_COPY_BYTES", 0)
    elif state == "new settings":
        site.edit_settings(cell=0.25)
    elif state == "no databases":
        for path in data_directory.rglob("*.db"):
            path.unlink()
    expected_tally_count = int(state != "no databases")
    with ExitStack() as stack:
        with fail_file_writes():
            stack.enter_context(site.run_hub())
            hub = site.hub
            with open_simulated_node(hub, site.directory / "n0") as step_node:
                wait_until(
                    lambda: hub.site_monitor.get_snapshot().time, "live metrics", on_poll=step_node
                )
            now = site.clock.utc_time
            receipt = deliver_lane_frames(hub, now - 1, now)
            problems = site.fetch_problems()
            admin = SteppingAdminClient(hub)
            admin.call_failing_api("POST", "/tallies", TALLY, 503)
            admin.call_failing_api("POST", "/access/token", {"name": "wall"}, 503)
            admin.call_failing_api("DELETE", "/setup/line", None, 503, name="line 0.1")
            tallies = site.fetch_json("/tallies")
        assert (receipt.committed, receipt.room, site.hub) == (None, 0, hub)
        assert "hub-data: File too large" in problems["disk"]
        assert len(tallies) == expected_tally_count
        assert site.fetch_problems() == {}
        assert deliver_lane_frames(site.hub, now - 1, now).committed
        assert len(site.fetch_json("/tallies")) == expected_tally_count


def test_hub_retries_slowly_when_disk_is_too_full_only_for_migration(site, monkeypatch):
    def raise_disk_error(*_):
        """Fail as the copy before a migration does."""
        raise DiskError("the copy cannot be written")

    usage = shutil.disk_usage(site.directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(application, "create_pre_migration_backup", raise_disk_error)
    with site.run_hub():
        hub = site.hub
        assert "the copy cannot be written" in site.fetch_problems()["disk"]
        monkeypatch.setattr(application, "create_pre_migration_backup", lambda *_: None)
        assert site.hub is hub
        site.clock.advance_time(RETRY_INTERVAL_SECONDS)
        assert site.fetch_problems() == {}
