"""Sessions, login links, changes to users and the last use of tokens, through the API."""

import pytest

from support.access import create_link_token, create_token_client, run_simulated_hub
from support.web import TEST_PASSWORD, ApiClient

NEW_PASSWORD = "another long one"


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    with run_simulated_hub(tmp_path_factory.mktemp("sessions")) as admin_client:
        admin_client.create_user_client("boss", role="admin", points=True)
        yield admin_client


def open_link(admin, link_token):
    """Return a client that is logged in by the link."""
    client = ApiClient(admin.data_directory)
    assert client.open_link(link_token).status == 303
    return client


def is_logged_in(client):
    return client.send_request("GET", "/api/v1/access/sessions").status == 200


def get_current_session(client):
    (session,) = (each for each in client.get_json("/access/sessions") if each["current"])
    return session


def test_link_session_is_listed_and_ends_with_its_link(admin):
    created_at = admin.clock.utc_time
    link_token = create_link_token(admin, 900)
    admin.clock.advance_time(600)
    client = open_link(admin, link_token)
    session = get_current_session(client)
    assert (session["name"], session["started"], session["expires"], session["sliding"]) == (
        "(link)",
        created_at + 600,
        created_at + 900,
        False,
    )
    assert session | {"current": False} in admin.get_json("/access/sessions")
    admin.clock.advance_time(299)
    assert is_logged_in(client)
    admin.clock.advance_time(1)
    assert not is_logged_in(client)
    assert session["id"] not in str(admin.get_json("/access/sessions"))


def test_revoke_session_revokes_its_link_but_no_other(admin):
    link_token, other_token = (create_link_token(admin, 900) for _ in range(2))
    first, second, other = (
        open_link(admin, each) for each in (link_token, link_token, other_token)
    )
    admin.call_api("DELETE", "/access/session", id=get_current_session(first)["id"])
    assert [is_logged_in(client) for client in (first, second, other)] == [False, False, True]
    assert b"has been revoked" in first.open_link(link_token).body


def test_password_reset_revokes_opened_links_only_for_admin(admin):
    link_token = create_link_token(admin, 900)
    caller, other = (open_link(admin, link_token) for _ in range(2))
    change = {"current": TEST_PASSWORD, "password": NEW_PASSWORD}
    admin.create_user_client("ivo").call_api("PUT", "/access/password", change)
    assert is_logged_in(other)
    caller.call_api("PUT", "/access/user", {"name": "boss", "password": NEW_PASSWORD})
    assert (is_logged_in(caller), is_logged_in(other)) == (True, False)
    assert other.open_link(link_token).status == 401
    assert is_logged_in(open_link(admin, create_link_token(admin, 900)))


def test_viewer_lists_and_revokes_only_own_sessions(admin):
    viewer, stranger = (admin.create_user_client(name) for name in ("vera", "rui"))
    phone = ApiClient(admin.data_directory)
    phone.log_in("vera")
    assert [
        (session["name"], session["expires"] - admin.clock.utc_time, session["sliding"])
        for session in viewer.get_json("/access/sessions")
    ] == [("vera", 30 * 86400, True)] * 2
    session_id = get_current_session(phone)["id"]
    assert "no session" in stranger.call_failing_api("DELETE", "/access/session", id=session_id)
    assert is_logged_in(phone)
    viewer.call_api("DELETE", "/access/session", id=session_id)
    assert (is_logged_in(viewer), is_logged_in(phone)) == (True, False)


def test_update_user_keeps_omitted_fields(admin):
    admin.create_user_client("eva", role="admin", points=True)
    for change, expected in (
        ({"password": NEW_PASSWORD}, {"role": "admin", "points": True}),
        ({"role": "viewer"}, {"role": "viewer", "points": True}),
        ({"points": False}, {"role": "viewer", "points": False}),
    ):
        admin.call_api("PUT", "/access/user", {"name": "eva", **change})
        assert {"name": "eva", **expected} in admin.get_json("/access")["users"]
    assert ApiClient(admin.data_directory).log_in("eva", NEW_PASSWORD).status == 303


def test_last_admin_cannot_be_removed_or_demoted(admin):
    expected = "'boss' is the last admin; make another user an admin first"
    assert admin.call_failing_api("DELETE", "/access/user", name="boss") == expected
    demotion = {"name": "boss", "role": "viewer"}
    assert admin.call_failing_api("PUT", "/access/user", demotion) == expected


def test_wrong_current_password_keeps_session_and_is_throttled(admin):
    user = admin.create_user_client("ana")
    change = {"current": "mistyped", "password": NEW_PASSWORD}
    statuses = [
        user.send_request("PUT", "/api/v1/access/password", change).status for _ in range(6)
    ]
    assert statuses == [400] * 5 + [429]
    assert len(admin.get_json("/audit", who="ana", action="failed password change")) == 5
    admin.clock.advance_time(5)
    user.call_api("PUT", "/access/password", change | {"current": TEST_PASSWORD})


def test_token_shows_last_use_to_within_a_minute(admin):
    client = create_token_client(admin, "grafana")
    first_time = admin.clock.utc_time

    def get_last_use():
        (token,) = admin.get_json("/access")["tokens"]
        return token["last_used"], token["last_address"]

    assert get_last_use() == (None, None)
    for expected_time in (first_time, first_time, first_time + 60):
        assert client.send_request("GET", "/metrics").status == 200
        assert get_last_use() == (expected_time, "127.0.0.1")
        admin.clock.advance_time(30)
