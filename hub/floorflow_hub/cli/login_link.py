"""`floorflow-hub link`: prints a temporary admin login for the running hub."""

import sys
from pathlib import Path

from floorflow_hub.web import client


def print_login_link(data_directory: Path, lifetime_seconds: int) -> None:
    """Print the link, and on standard error its lifetime and any proxy or certificate note."""
    print(client.build_login_link(data_directory, lifetime_seconds))
    print(
        f"The link is valid for {lifetime_seconds // 60} min, and a login with it ends by then. "
        "For lasting access, add a user on the Access page.",
        file=sys.stderr,
    )
    if not (addresses := client.read_server_addresses(data_directory)).url:
        print("Put the proxy's address before it.", file=sys.stderr)
    elif addresses.fingerprint:
        print(f"The certificate's SHA-256 fingerprint is {addresses.fingerprint}", file=sys.stderr)
