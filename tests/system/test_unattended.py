"""A hub and its nodes under faults: crashes, revocation, floods, full spools and full disks."""

import re
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zmq

from floorflow_common import keys, protocol, settings_file
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_hub.application import open_hub
from floorflow_hub.storage.database import open_hub_database
from floorflow_sim.evaluation.fault_injection import run_fault_injection
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.load_generator import NodeLoadGenerator
from floorflow_sim.harness.processes import (
    fetch_live_snapshot,
    find_free_port,
    start_fake_node,
    start_hub,
)
from floorflow_sim.harness.stored_gaps import load_gaps
from floorflow_sim.harness.tcp_proxy import TcpProxy
from support.commands import wait_until
from support.depth import render_depth_frame
from support.lanes import open_simulated_hub, open_simulated_node
from support.web import ApiClient, SteppingAdminClient


def test_injected_faults_change_nothing_but_recorded_gaps(tmp_path):
    result = run_fault_injection(tmp_path, 24, seed=1)
    assert len(result.fault_counts) >= 7
    assert result.period_count >= 3
    assert result.crossing_count > 10
    assert (result.mismatched_periods, result.unexplained_gaps) == ([], [])
    assert not any(line.startswith("Traceback") for line in result.log_lines)


class TwoNodeSite:
    """The settings files of a hub and two nodes, and the processes that a test starts for them."""

    def __init__(self, directory, stack):
        self.directory = directory
        self.stack = stack
        self.port = find_free_port()
        self.log_lines = []
        self.settings = build_lane_settings(directory, 2, 2, f"tcp://127.0.0.1:{self.port}")
        self.data_directory = directory / self.settings.hub.data
        settings_file.create_settings_file(directory / "site.toml", self.settings)

    def start_hub(self, *command_prefix):
        """Start the hub as a process, and return that once it is ready."""
        hub = start_hub(self.directory, self.log_lines, *command_prefix)
        self.stack.callback(hub.stop)
        assert hub.ready_event.wait(120), self.log_lines
        return hub

    def write_node_settings(self, index, port=None, source="realsense", **options):
        """Write a node's settings file, and return its name."""
        settings = NodeSettings(
            f"tcp://127.0.0.1:{port or self.port}",
            keys.load_public_key(self.data_directory),
            (CameraSettings("c", source),),
            f"n{index}",
            **options,
        )
        settings_file.create_settings_file(self.directory / f"n{index}.toml", settings)
        return f"n{index}.toml"

    def start_node(self, index, port=None, **options):
        """Start a node process with a fake camera."""
        file_name = self.write_node_settings(index, port, **options)
        node = start_fake_node(self.directory, self.log_lines, file_name, index, "boot")
        self.stack.callback(node.stop)

    def fetch_health(self):
        """Return the health of a hub that runs its own main loop."""
        return ApiClient.from_admin_key(self.data_directory).get_json("/health")

    def fetch_frame_counts(self):
        """Return the number of frames that the hub has received from each camera."""
        return [camera["frames"] for camera in self.fetch_health()["cameras"]]

    def count_log_lines(self, text):
        """Return how many lines of the processes' output contain `text`."""
        return sum(text in line for line in self.log_lines)


@pytest.fixture
def site(tmp_path):
    """A site whose processes are stopped after the test."""
    with ExitStack() as stack:
        yield TwoNodeSite(tmp_path, stack)


def scrape_metric(hub, name):
    """Return the value of a metric of a hub in this thread, or 0 if it is absent."""
    text = SteppingAdminClient(hub).send_request("GET", "/metrics").body.decode()
    match = re.search(rf"^floorflow_{re.escape(name)} (.*)", text, re.M)
    return float(match[1]) if match else 0


def test_hub_ignores_invalid_settings_and_revokes_node_removed_from_them(site, caplog):
    settings_path = site.directory / "site.toml"
    with (
        open_simulated_hub(site.settings, site.directory) as hub,
        open_simulated_node(hub, site.directory / "n0") as step_kept_node,
        open_simulated_node(hub, site.directory / "n1") as step_revoked_node,
    ):

        def step_nodes():
            """Let each node send its new frames."""
            step_kept_node()
            step_revoked_node()

        frame_counts = hub.pipeline.receiver.health.received_frame_counts
        wait_until(lambda: len(frame_counts) == 2, "frames of both nodes", on_poll=step_nodes)
        settings_path.write_text("[[node")
        step_nodes()
        step_nodes()
        assert caplog.text.count("the settings in use are kept") == 1
        assert hub.pipeline.settings is site.settings

        settings_path.unlink()
        settings_file.create_settings_file(
            settings_path, msgspec.structs.replace(site.settings, node=site.settings.node[:1])
        )
        wait_until(
            lambda: len(hub.pipeline.settings.cameras) == 1, "the reload", on_poll=step_nodes
        )
        previous_counts = frame_counts.copy()
        wait_until(
            lambda: "does not know this node's key" in caplog.text,
            "the revoked node to report the cause",
            on_poll=step_nodes,
        )
        wait_until(
            lambda: frame_counts["n0/c"] > previous_counts["n0/c"] + 5,
            "more frames of the other node",
            on_poll=step_nodes,
        )
        assert frame_counts["n1/c"] == previous_counts["n1/c"]
        assert scrape_metric(hub, 'frames_total{camera="n0/c"}') > 5
        assert b"n1" not in SteppingAdminClient(hub).send_request("GET", "/metrics").body


def test_hub_counts_flood_and_still_receives_other_node(site, caplog):
    with (
        open_simulated_hub(site.settings, site.directory) as hub,
        open_simulated_node(hub, site.directory / "n0") as step_node,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.linger = 0
        socket.curve_serverkey = keys.encode_z85_key(keys.load_public_key(site.data_directory))
        socket.curve_secretkey = keys.encode_z85_key(keys.load_secret_key(site.directory / "n1"))
        socket.curve_publickey = keys.encode_z85_key(keys.load_public_key(site.directory / "n1"))
        socket.connect(hub.node_server.address)
        socket.send(bytes(protocol.MAX_MESSAGE_BYTES + 1))

        def flood_and_step_node():
            """Queue invalid messages from n1, and then let n0 send its new frames."""
            with suppress(zmq.Again):
                for _ in range(1000):
                    socket.send(b"invalid", zmq.NOBLOCK)
            step_node()

        health = hub.pipeline.receiver.health
        wait_until(
            lambda: health.rejected_message_counts["n1", "flooding"] > 10_000,
            "10,000 rejected messages",
            on_poll=flood_and_step_node,
        )
        previous_count = health.received_frame_counts["n0/c"]
        wait_until(
            lambda: (
                health.received_frame_counts["n0/c"] > previous_count + 15
                and hub.site_monitor.get_snapshot().time
            ),
            "live metrics during the flood",
            on_poll=flood_and_step_node,
        )
        assert scrape_metric(hub, 'refused_messages_total{cause="flooding",node="n1"}') > 10_000
    assert caplog.text.count("node n1 is refused") < 15


def test_hub_records_gap_when_spool_of_node_overflows(site):
    with (
        open_hub(site.settings, site.directory, is_analysis_enabled=False) as hub,
        closing(TcpProxy(site.port)) as proxy,
    ):
        site.start_node(0, proxy.port, spool_hours=4 / 3600)
        site.start_node(1)
        frame_counts = hub.pipeline.receiver.health.received_frame_counts
        wait_until(lambda: frame_counts["n0/c"], "frames of n0", on_poll=hub.run_iteration)
        proxy.drop_upstream = True
        partition_time = time.time()
        wait_until(
            lambda: site.count_log_lines("the spool is full"),
            "the node to report a full spool",
            on_poll=hub.run_iteration,
        )
        proxy.restore_link()
        gap, *_ = wait_until(
            lambda: load_gaps(hub.pipeline.database), "a stored gap", on_poll=hub.run_iteration
        )
    assert (gap.camera, gap.cause) == ("n0/c", "spool overflow")
    assert gap.start <= partition_time < gap.end


def test_hub_keeps_live_metrics_and_loses_nothing_while_disk_is_unwritable(site):
    def set_file_size_limit(max_bytes):
        """Limit the hub's files. At 0, every write fails."""
        resource.prlimit(hub.popen.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))

    def fetch_live_time():
        """Return the time of the live metrics, or 0 if they are stale."""
        return fetch_live_snapshot(site.directory)["time"] or 0

    site.start_node(0)
    site.start_node(1)
    hub = site.start_hub()
    wait_until(lambda: fetch_live_time() and all(site.fetch_frame_counts()), "live metrics")
    set_file_size_limit(0)
    wait_until(lambda: not site.fetch_health()["disk"]["is_writable"], "a failed write")
    failure_time = time.time()
    wait_until(lambda: fetch_live_time() > failure_time + 6, "6 s of live metrics without a disk")
    assert fetch_live_snapshot(site.directory)["zones"]["zone 0.0"]["people"] is not None
    assert site.count_log_lines("the disk cannot be written")
    set_file_size_limit(resource.RLIM_INFINITY)
    with open_hub_database(site.data_directory, is_writable=False) as database:
        periods = database.table("periods")
        wait_until(
            lambda: periods.count_where("start >= ?", [failure_time + 6]),
            "the periods of the outage to be stored",
        )
        rows = database.execute("SELECT coverage FROM periods WHERE start > ?", [failure_time])
        assert set(rows) == {(1,)}
        assert load_gaps(database) == []


def test_live_metrics_do_not_wait_for_backlog(site):
    with (
        open_hub(site.settings, site.directory, is_analysis_enabled=False) as hub,
        closing(NodeLoadGenerator(site.settings, site.directory, backlog_seconds=3000)) as nodes,
    ):
        wait_until(
            lambda: hub.site_monitor.get_snapshot().time,
            "live metrics",
            on_poll=lambda: (nodes.run_iteration(), hub.run_iteration()),
        )
        for spool in nodes.spools:
            assert spool.last_batch_id - spool.read_oldest_batches(1)[0] > 100


@pytest.mark.usefixtures("rs")
def test_node_and_hub_connect_only_to_each_other(tmp_path, strace):
    def build_strace_prefix(file_name):
        """Return the command prefix that logs a process's outgoing network calls."""
        options = "-f --seccomp-bpf -D -qq -s0 -e trace=connect,sendto,sendmsg,sendmmsg"
        return strace, *options.split(), "-o", str(tmp_path / file_name)

    def read_addresses(file_name):
        """Return the IP socket addresses in an strace log."""
        return set(re.findall(r"sa_family=AF_INET6?, ([^}]*)", (tmp_path / file_name).read_text()))

    np.save(tmp_path / "a.npy", render_depth_frame([(0, 3)]).depth)
    with ExitStack() as stack:
        site = TwoNodeSite(tmp_path, stack)
        site.start_hub(*build_strace_prefix("hub.calls"))
        site.start_node(1)
        file_name = site.write_node_settings(0, source=f"still:{tmp_path}/a.npy")
        command = str(Path(sys.executable).with_name("floorflow-edge")), "run", "--config"
        node = subprocess.Popen(
            [*build_strace_prefix("node.calls"), *command, file_name], cwd=tmp_path
        )
        stack.callback(node.wait)
        stack.callback(node.terminate)
        wait_until(lambda: site.fetch_frame_counts()[0], "frames of the real node")
        report_path = site.data_directory / "report.html"
        wait_until(
            lambda: report_path.exists() and "Calendar" in report_path.read_text(), "a report"
        )
    assert read_addresses("node.calls") == {
        f'sin_port=htons({site.port}), sin_addr=inet_addr("127.0.0.1")'
    }
    assert "sendto" in (tmp_path / "hub.calls").read_text()
    assert read_addresses("hub.calls") == set()
