"""Password hashing, and the import cost of the modules that commands use."""

import hashlib
import subprocess
import sys

from floorflow_hub.web.auth import credentials
from floorflow_hub.web.auth.credentials import hash_password, verify_password

PASSWORD = "correct horse battery"


def test_verify_password_accepts_stored_hashes_after_cost_is_raised(monkeypatch):
    salt = bytes(range(16))
    legacy_hash = salt + hashlib.scrypt(
        PASSWORD.encode(), salt=salt, n=1 << 15, r=8, p=3, maxmem=1 << 26, dklen=32
    )
    previous_hash = hash_password(PASSWORD)
    monkeypatch.setattr(credentials, "SCRYPT_PARAMETERS", bytes([16, 8, 1]))
    new_hash = hash_password(PASSWORD)
    assert new_hash.startswith(bytes([16, 8, 1]))
    for password_hash in (legacy_hash, previous_hash, new_hash):
        assert verify_password(PASSWORD, password_hash)
        assert not verify_password("wrong", password_hash)


def test_verify_password_rejects_unknown_user():
    assert not verify_password("", None)


def test_client_imports_no_web_framework():
    script = "import sys, floorflow_hub.web.client; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fastapi", "starlette", "pydantic", "uvicorn"} & set(module_names)
