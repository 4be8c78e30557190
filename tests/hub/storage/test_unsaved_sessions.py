"""Logins on a disk that cannot be written."""

from contextlib import closing

from floorflow_hub.storage.access import LINK_PRINCIPAL, AccessStore, Principal
from support.disks import fail_file_writes

USER = Principal("ana", "viewer", points=False)


def test_login_succeeds_until_next_write_when_disk_is_unwritable(tmp_path):
    with closing(AccessStore(tmp_path)) as store:
        store.add_user(USER, b"hash")
        store.create_link_session("revoked", 100, 0, "")
        store.revoke_session(store.list_sessions(0, None)[0].id)
        with fail_file_writes():
            user_token = store.create_session("ana", b"hash", 0)
            link_token = store.create_link_session("valid", 100, 0, "")
            rejected_tokens = (
                store.create_session("ana", b"old hash", 0),
                store.create_link_session("revoked", 100, 0, ""),
            )
        assert rejected_tokens == (None, None)
        assert store.authenticate_session(user_token, 1) == USER
        assert store.authenticate_session(link_token, 99) == LINK_PRINCIPAL
        assert store.authenticate_session(link_token, 100) is None
        store.delete_principal("users", "ana")
        assert store.authenticate_session(user_token, 1) is None
