"""A mosquitto broker on loopback, and a subscriber to all its topics."""

import getpass
import socket
import subprocess
from contextlib import contextmanager

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from support.commands import wait_until


def is_port_open(port):
    """Return whether a loopback port accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_broker(executable, directory, port, options="allow_anonymous true"):
    """Run mosquitto on loopback. It retains no messages from one run to the next."""
    text = f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\n{options}\n"
    (directory / "broker.conf").write_text(text)
    with subprocess.Popen([executable, "-c", "broker.conf"], cwd=directory) as process:
        try:
            wait_until(lambda: is_port_open(port), "the broker to listen")
            yield
        finally:
            process.kill()


@contextmanager
def subscribe_to_all_topics(port):
    """Yield each topic's latest payload, and all the messages in order."""
    latest_payloads = {}
    messages = []

    def record_message(_, __, message):
        """Record a message. An empty payload clears its topic."""
        messages.append((message.topic, message.payload))
        latest_payloads[message.topic] = message.payload
        if not message.payload:
            del latest_payloads[message.topic]

    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = record_message
    client.on_connect = lambda *_: client.subscribe("#")
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        yield latest_payloads, messages
    finally:
        client.disconnect()
        client.loop_stop()
