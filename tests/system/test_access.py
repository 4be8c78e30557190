"""Authentication, permissions, request limits, TLS and the audit log."""

import hashlib
import http.client
import io
import re
import socket
import ssl
import struct
import time
import zlib
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pytest
from msgspec.structs import replace
from PIL import Image

from floorflow_common.errors import InputError
from floorflow_hub.core.errors import ServiceUnavailableError
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.storage import audit_log
from floorflow_hub.storage.access import AccessStore, Principal
from floorflow_hub.web import client, server
from floorflow_hub.web.auth.credentials import create_link_token, load_web_key
from floorflow_hub.web.pages import PAGE_TITLES
from floorflow_sim.harness.processes import find_free_port
from support.commands import run_command
from support.web import LOOPBACK_HUB_SETTINGS, TEST_PASSWORD, ApiClient, run_hub_in_thread

# For a viewer without the `points` permission: the permitted writes, and the forbidden reads.
SELF_SERVICE_OPERATIONS = {
    ("PUT", "/api/v1/access/password"),
    ("POST", "/api/v1/access/logout"),
    ("DELETE", "/api/v1/access/session"),
}
RESTRICTED_PATHS = {
    f"/api/v1/{path}"
    for path in ("points", "access", "audit", "audit/filters", "audit/export", "setup/feeds")
}
WEBHOOK = {"name": "a", "url": "http://127.0.0.1:9/token-in-path", "secret": "s" * 16}


@contextmanager
def run_empty_hub(config_directory, **hub_settings):
    """Run a hub without cameras, and yield an admin's client."""
    settings = SiteSettings(hub=replace(LOOPBACK_HUB_SETTINGS, **hub_settings))
    with run_hub_in_thread(settings, config_directory) as hub:
        yield ApiClient.from_admin_key(hub.data_directory)


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    with run_empty_hub(tmp_path_factory.mktemp("access")) as admin_client:
        yield admin_client


@pytest.fixture
def anonymous(admin):
    return ApiClient(admin.data_directory)


def list_operations(admin):
    """Return the method and path of every operation in the OpenAPI document."""
    return [
        (method.upper(), path.replace("{table}", "areas"))
        for path, path_item in admin.get_json("/openapi.json")["paths"].items()
        for method in path_item
    ]


def test_routes_reject_unauthenticated_requests_except_login_and_healthz(admin, anonymous):
    other_paths = "", *PAGE_TITLES, "metrics", "report", "static/main.js", "api/v1/openapi.json"
    other_paths += ("docs",)
    near_public_paths = "login/../metrics", "healthz/", "/healthz", "healthz/../api/v1/now"
    near_public_paths += ("login%2f..%2f",)
    routes = list_operations(admin)
    routes += [("GET", f"/{path}") for path in (*other_paths, *near_public_paths)]
    stale_cookie = admin.create_user_client("deleted").headers["Cookie"]
    admin.call_api("DELETE", "/access/user", name="deleted")
    assert len(routes) > 70
    for headers in (
        {},
        {"Authorization": "Bearer "},
        {"Authorization": "Bearer é"},
        {"Cookie": stale_cookie},
    ):
        assert {anonymous.send_request(*route, None, headers).status for route in routes} == {401}
    for path in ("/healthz", "/login"):
        assert anonymous.send_request("GET", path).status == 200
    assert anonymous.send_request("GET", "/metrics").headers["www-authenticate"] == "Bearer"


def test_viewer_cannot_write_and_points_need_their_own_permission(admin):
    viewer = admin.create_user_client("vera")
    for method, path in set(list_operations(admin)) - SELF_SERVICE_OPERATIONS:
        is_forbidden = viewer.send_request(method, path, name="a", node="a", id=1).status == 403
        assert is_forbidden == (method != "GET" or path in RESTRICTED_PATHS), (method, path)
    assert viewer.send_request("GET", "/setup").status == 403
    assert viewer.send_request("GET", "/health").status == 200
    # The permission is checked before the body is read. This body never arrives.
    assert viewer.send_request("PUT", "/api/v1/plan", b"", {"Content-Length": "9"}).status == 403
    admin_user = admin.create_user_client("boss", role="admin")
    admin_user.call_failing_api("GET", "/points", expected_status=403)
    admin.call_api("PUT", "/access/user", {"name": "vera", "points": True})
    assert viewer.get_json("/points")["points"] is None  # Without a camera: unknown, not empty.


def test_site_response_includes_default_settings(admin):
    corners = [[0, 0], [2, 0], [2, 2]]
    admin.call_api("POST", "/setup/queue", {"name": "q", "outline": corners, "exit": corners[:2]})
    admin.call_api("POST", "/setup/alert", {"name": "long", "place": "q", "people": 9})
    site = admin.get_json("/site")
    assert (site["queue"][0]["target_minutes"], site["alert"][0]["hold"]) == (10, 60)


def test_session_cannot_write_without_its_csrf_token(admin, anonymous):
    user, other_user = (admin.create_user_client(name, role="admin") for name in ("ana", "rui"))
    body = {"name": "Changed", "timezone": "UTC"}
    for csrf_token in ("", other_user.headers["X-CSRF-Token"]):
        headers = {"X-CSRF-Token": csrf_token}
        assert user.send_request("PUT", "/api/v1/setup/site", body, headers).status == 403
    assert admin.get_json("/site")["name"] != "Changed"
    user.call_api("PUT", "/setup/site", body)
    assert admin.get_json("/site")["name"] == "Changed"
    for headers in ({"Origin": "https://elsewhere.example"}, {"Sec-Fetch-Site": "same-site"}):
        assert anonymous.log_in("ana", **headers).status == 403
    cookie = ApiClient(admin.data_directory).log_in("ana").headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
    for api_client, path in ((user, "/"), (user, "/api/v1/now"), (anonymous, "/login")):
        policy = api_client.send_request("GET", path).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


def test_credentials_are_invalid_at_once_after_logout_password_change_or_revocation(admin):
    first = admin.create_user_client("eva")
    second, third = (ApiClient(admin.data_directory) for _ in range(2))
    second.log_in("eva")
    third.log_in("eva")
    third.call_api("POST", "/access/logout")
    third.call_failing_api("GET", "/now", expected_status=401)
    change = {"current": TEST_PASSWORD, "password": "another long one"}
    first.call_api("PUT", "/access/password", change)
    second.call_failing_api("GET", "/now", expected_status=401)
    first.call_failing_api("PUT", "/access/password", change | {"password": "a third long one"})
    assert first.send_request("GET", "/api/v1/now").status == 200
    assert second.log_in("eva", "another long one").status == 303

    token = admin.call_api("POST", "/access/token", {"name": "grafana"})["token"]
    token_client = ApiClient(admin.data_directory, token)
    assert token_client.send_request("GET", "/metrics").status == 200
    stored = b"".join(path.read_bytes() for path in admin.data_directory.glob("access.db*"))
    secrets = token, "another long one", second.headers["Cookie"].partition("=")[2]
    assert [secret for secret in secrets if secret.encode() in stored] == []
    admin.call_api("DELETE", "/access/token", name="grafana")
    assert token_client.send_request("GET", "/metrics").status == 401


def test_login_link_is_rejected_when_expired_altered_or_used_as_bearer_token(admin, anonymous):
    token = run_command("hub", "link", admin.data_directory).strip().partition("key=")[2]
    expires_at, _, signature = token.partition("-")
    assert anonymous.send_request("GET", "/login", key=token).status == 303
    web_key = load_web_key(admin.data_directory)
    expired_token = create_link_token(web_key, int(time.time()) - 1)
    for invalid_token in (expired_token, f"{int(expires_at) + 1}-{signature}", "", "é", web_key):
        assert anonymous.send_request("GET", "/login", key=invalid_token).status == 401
    ApiClient(admin.data_directory, token).call_failing_api("GET", "/now", expected_status=401)


def test_new_hub_has_no_users_and_throttles_and_audits_failed_logins(tmp_path):
    with run_empty_hub(tmp_path) as admin:
        assert admin.get_json("/access") == {"users": [], "tokens": []}
        user = admin.create_user_client("ana", role="admin")
        anonymous = ApiClient(admin.data_directory)
        user.call_api("POST", "/setup/webhook", WEBHOOK)
        assert user.send_request("GET", "/api/v1/export/areas", resolution="day").status == 200
        run_command("hub", "export", admin.data_directory, "--out", tmp_path / "areas.csv")
        attempts = [("ana", "wrong"), *[("my-password", "")] * 4, ("ana", TEST_PASSWORD)]
        responses = [
            anonymous.log_in(*attempt, **{"X-Forwarded-For": f"192.0.2.{index}"})
            for index, attempt in enumerate(attempts)
        ]
        assert [response.status for response in responses] == [401] * 5 + [429]
        assert 0 < int(responses[-1].headers["retry-after"]) <= 5
        assert b"Too many tries" in responses[-1].body
        entries = admin.get_json("/audit")[::-1]
        assert "s" * 16 not in str(admin.get_json("/setup/feeds"))
    assert [(entry["who"], entry["action"]) for entry in entries] == [
        ("(command)", "add user"),
        *[("ana", action) for action in ("log in", "add webhook", "export")],
        ("(command)", "export to a file"),
        ("ana", "failed login"),
        *[("(unknown)", "failed login")] * 4,
    ]
    assert not re.search("horse|my-password|ssss|token-in-path", str(entries))
    assert {entry["address"] for entry in entries} == {"127.0.0.1"}


def test_session_is_extended_by_use_for_viewer_but_not_for_admin(tmp_path):
    store = AccessStore(tmp_path)
    for role in ("viewer", "admin"):
        store.add_user(Principal(role, role, False), b"digest")
    viewer_token, admin_token = (
        store.create_session(name, b"digest", 0) for name in ("viewer", "admin")
    )
    for day in range(0, 400, 20):
        assert store.authenticate_session(viewer_token, day * SECONDS_PER_DAY)
    assert not store.authenticate_session(viewer_token, 420 * SECONDS_PER_DAY)
    assert store.authenticate_session(admin_token, 11 * 3600)
    assert not store.authenticate_session(admin_token, 13 * 3600)


def test_audit_log_keeps_changes_despite_many_failed_logins(tmp_path, monkeypatch):
    monkeypatch.setattr(audit_log, "MAX_FAILED_LOGIN_COUNT", 10)
    store = AccessStore(tmp_path)
    store.write_audit_entry("ana", "", "add zone", 0)
    for second in range(299):
        store.write_audit_entry("(unknown)", "", audit_log.FAILED_LOGIN_ACTION, second)
    user_names = [entry.who for entry in store.list_audit_entries(10**6, 1000)]
    assert user_names == ["(unknown)"] * 10 + ["ana"]


def test_access_store_starts_empty_when_database_is_corrupt(tmp_path):
    with closing(AccessStore(tmp_path)) as store:
        store.write_audit_entry("ana", "", "add zone", 0)
    (tmp_path / "access.db").write_bytes(b"damaged" * 1000)
    assert AccessStore(tmp_path).list_audit_entries(10**6, 1) == []
    assert (tmp_path / "damaged-access.db").exists()


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def build_oversized_png(side_pixels):
    """Return a small PNG whose header declares a square of `side_pixels`."""
    png = encode_image(Image.new("1", (8, 8)), "PNG")
    header = b"IHDR" + struct.pack(">II", side_pixels, side_pixels) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b'<svg xmlns="http://www.w3.org/2000/svg"><script/></svg>', "not a whole PNG"),
        (b"%PDF-1.7", "not a whole PNG"),
        (b"", "not a whole PNG"),
        (encode_image(Image.effect_noise((200, 200), 50), "JPEG")[:3000], "not a whole PNG"),
        (build_oversized_png(7000), "over 40,000,000 pixels"),
        (build_oversized_png(60_000), "over 40,000,000 pixels"),
    ],
    ids=["svg", "pdf", "empty", "truncated", "large", "decompression bomb"],
)
def test_plan_upload_is_rejected_when_invalid_or_too_large(admin, content, expected_error):
    original_plan = admin.get_json("/site")["plan"]
    assert expected_error in admin.call_failing_api("PUT", "/plan", content)
    assert admin.get_json("/site")["plan"] == original_plan


def test_request_is_rejected_before_body_is_sent_when_over_limit(admin):
    for path, byte_count, expected_limit in (
        ("/api/v1/plan", 21 << 20, "20 MB"),
        ("/api/v1/setup/zone", 1 << 20, "0.25 MB"),
    ):
        response = admin.send_request("PUT", path, b"", {"Content-Length": str(byte_count)})
        assert response.status == 413
        assert expected_limit in response.json["error"]
    assert admin.call_failing_api("POST", "/edits", b"[" * 100_000)


@pytest.mark.parametrize(
    "content_type", ["application/json", "text/plain", "application/x-www-form-urlencoded"]
)
def test_json_body_is_decoded_strictly_with_any_content_type(admin, content_type):
    for body, expected_error in (
        ({"seconds": "5"}, "Expected `int`, got `str` - at `$.seconds`"),
        ({"seconds": 5, "extra": 1}, "Object contains unknown field `extra`"),
        (b"{", "Input data was truncated"),
        (b"", "body: Field required"),
    ):
        headers = {"Content-Type": content_type}
        response = admin.send_request("POST", "/api/v1/calibration", body, headers)
        assert (response.status, response.json) == (400, {"error": expected_error})


def test_static_file_is_not_resent_when_unchanged(admin):
    etag = admin.send_request("GET", "/static/main.js").headers["etag"]
    response = admin.send_request("GET", "/static/main.js", None, {"If-None-Match": etag})
    assert (response.status, response.headers["cache-control"]) == (304, "private, no-cache")


def test_plan_upload_keeps_orientation_and_color_and_drops_metadata(admin):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "The architect"})  # Orientation (90 degrees), and Artist.
    cmyk_jpeg = encode_image(Image.new("CMYK", (40, 20), (0, 0, 0, 127)), "JPEG", exif=exif)
    for content, expected_size, expected_gray in (
        (cmyk_jpeg, (20, 40), 128),
        (encode_image(Image.new("RGBA", (6144, 20), (0, 0, 0, 0)), "PNG"), (3072, 10), 255),
        (encode_image(Image.new("I;16", (40, 20), 1 << 15), "PNG"), (40, 20), 128),
    ):
        admin.call_api("PUT", "/plan", content)
        served = admin.send_request("GET", "/api/v1/plan").body
        image = Image.open(io.BytesIO(served)).convert("L")
        assert image.size == expected_size
        assert image.getpixel((5, 5)) == pytest.approx(expected_gray, abs=3)
        assert b"architect" not in served


def test_server_requires_tls_with_persistent_certificate_beyond_loopback(tmp_path):
    fingerprints = set()

    def connect_with_tls(port, certificate_path):
        """Open a verified TLS connection, and record the server's fingerprint."""
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.sock = ssl.create_default_context(cafile=certificate_path).wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname=socket.gethostname()
        )
        fingerprints.add(hashlib.sha256(connection.sock.getpeercert(True)).hexdigest())
        return connection

    tls_settings = {"certificate": "hub-data/web.pem", "certificate_key": "hub-data/web.pem"}
    certificate_path = tmp_path / "hub-data/web.pem"
    for hub_settings in ({"web_host": "0.0.0.0"}, {"web_host": "0.0.0.0"}, tls_settings):
        with run_empty_hub(tmp_path, **hub_settings) as admin:
            addresses = client.read_server_addresses(admin.data_directory)
            port = int(addresses.url.rpartition(":")[2])
            link = client.build_login_link(admin.data_directory, 60)
            tls_client = ApiClient(
                admin.data_directory,
                connection_factory=partial(connect_with_tls, port, certificate_path),
            )
            response = tls_client.send_request("GET", link.removeprefix(addresses.url))
            assert link.startswith("https://")
            assert "Secure" in response.headers["set-cookie"]
            assert fingerprints == {addresses.fingerprint}
            plaintext_client = ApiClient(
                admin.data_directory,
                connection_factory=partial(http.client.HTTPConnection, "127.0.0.1", port),
            )
            with pytest.raises((http.client.HTTPException, ConnectionError)):
                plaintext_client.send_request("GET", "/healthz")
    assert certificate_path.stat().st_mode & 0o077 == 0
    with (
        pytest.raises(InputError, match="no certificate with its key"),
        run_empty_hub(tmp_path, **tls_settings | {"certificate_key": "hub-data/web.key"}),
    ):
        pass


def test_server_accepts_and_trusts_only_proxy_when_one_is_configured(tmp_path):
    port = find_free_port()
    with run_empty_hub(tmp_path, web_port=port, proxies=("127.0.0.2",)) as admin:

        def create_client(source_address):
            connect = partial(
                http.client.HTTPConnection, "127.0.0.1", port, 60, (source_address, 0)
            )
            return ApiClient(admin.data_directory, connection_factory=connect)

        assert create_client("127.0.0.3").send_request("GET", "/login").status == 403
        headers = {"X-Forwarded-For": "192.0.2.1, 192.0.2.7", "X-Forwarded-Proto": "https"}
        link = client.build_login_link(admin.data_directory, 60)
        response = create_client("127.0.0.2").send_request("GET", link, None, headers)
        assert "Secure" in response.headers["set-cookie"]
        assert admin.get_json("/audit")[0]["address"] == "192.0.2.7"


def test_server_evicts_oldest_idle_connections_at_connection_limit(admin, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTION_COUNT", 20)
    address = "127.0.0.1", client.read_server_addresses(admin.data_directory).own_port
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(address, 60)) for _ in range(50)
        ]
        assert admin.get_json("/health")["cameras"] == []
        assert {connection.recv(1) for connection in connections[:30]} == {b""}


def test_create_token_raises_retryable_error_when_database_is_read_only(tmp_path):
    store = AccessStore(tmp_path)
    store._database.execute("PRAGMA query_only = ON")
    with pytest.raises(ServiceUnavailableError, match="check its disk"):
        store.create_token(Principal("wall", "viewer", points=False))
