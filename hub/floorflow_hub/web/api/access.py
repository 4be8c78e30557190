"""Endpoints for users, API tokens and sessions."""

from typing import Annotated

import msgspec
from fastapi import HTTPException, Query
from msgspec import UNSET, UnsetType

from floorflow_common.errors import InputError
from floorflow_common.settings_file import DisplayName
from floorflow_hub.core.audit_details import SECRET_CHANGE, find_changes
from floorflow_hub.storage.access import Principal, Role, TokenRecord
from floorflow_hub.storage.sessions import Session
from floorflow_hub.web.auth.credentials import hash_password, verify_password

from .auditing import write_audit_entry
from .routing import Context, JsonBody, RequestStruct, build_policy, create_api_router

router = create_api_router("access")
Password = Annotated[str, msgspec.Meta(min_length=10, max_length=200)]


class PrincipalRequest(RequestStruct, frozen=True):
    """A name and its permissions. `points` permits reading live positions."""

    name: DisplayName
    role: Role = "viewer"
    points: bool = False

    def __post_init__(self) -> None:
        if self.name != self.name.strip() or self.name.startswith("("):
            raise ValueError("a name begins with no bracket, and has no spaces at its ends")

    @property
    def principal(self) -> Principal:
        return Principal(self.name, self.role, self.points)


class UserRequest(PrincipalRequest, frozen=True):
    """A user's name, permissions and password. `points` permits reading live positions."""

    password: Password | None = None


class UserUpdateRequest(RequestStruct, frozen=True):
    """A user's name and the values to change. An omitted field keeps its value."""

    name: DisplayName
    role: Role | UnsetType = UNSET
    points: bool | UnsetType = UNSET
    password: Password | None = None


class PasswordChangeRequest(RequestStruct, frozen=True):
    """The current password and the new one."""

    current: Annotated[str, msgspec.Meta(max_length=200)]
    password: Password


class PrincipalsResponse(msgspec.Struct):
    """The names and permissions of all users and API tokens."""

    users: list[Principal]
    tokens: list[TokenRecord]


class TokenResponse(msgspec.Struct):
    """A new bearer token, which cannot be retrieved again."""

    token: str


@router.get("/access", operation_id="list_access", openapi_extra=build_policy("admin"))
def list_principals(context: Context) -> PrincipalsResponse:
    """List the users, and the API tokens with their last use."""
    return PrincipalsResponse(
        users=context.access_store.list_principals("users"),
        tokens=context.access_store.list_tokens(),
    )


@router.post("/access/user", operation_id="add_user")
def add_user(context: Context, body: JsonBody[UserRequest]) -> None:
    """Add a user. `password` is required."""
    if not body.password:
        raise InputError("a new user needs a password of 10 characters or more")
    context.access_store.add_user(body.principal, hash_password(body.password))


@router.put("/access/user", operation_id="change_user")
def update_user(context: Context, body: JsonBody[UserUpdateRequest]) -> None:
    """Change a user's permissions or password. The last admin cannot be demoted.

    A new `password` ends that user's other sessions, and an admin's also revokes the login links
    that have been opened.
    """
    old_user, new_user = context.access_store.update_user(
        body.name,
        context.clock.get_utc_time(),
        role=None if body.role is UNSET else body.role,
        points=None if body.points is UNSET else body.points,
        password_hash=hash_password(body.password) if body.password else None,
        kept_session=context.session_token,
    )
    changes = find_changes(old_user, new_user)
    if body.password:
        changes["password",] = SECRET_CHANGE
    context.audit_fields.update(msgspec.structs.asdict(new_user))
    context.audit_changes.update(
        {("user", body.name, *path): change for path, change in changes.items()}
    )


@router.delete("/access/user", operation_id="remove_user")
def delete_user(context: Context, name: str) -> None:
    """Delete a user, and end that user's sessions. The last admin cannot be deleted."""
    user = context.access_store.delete_principal("users", name)
    context.audit_fields.update(msgspec.structs.asdict(user))


@router.post("/access/token", operation_id="add_token")
def create_token(context: Context, body: JsonBody[PrincipalRequest]) -> TokenResponse:
    """Create an API token."""
    return TokenResponse(context.access_store.create_token(body.principal))


@router.delete("/access/token", operation_id="revoke_token")
def revoke_token(context: Context, name: str) -> None:
    """Revoke an API token, with immediate effect."""
    token = context.access_store.delete_principal("tokens", name)
    context.audit_fields.update(msgspec.structs.asdict(token))


@router.put(
    "/access/password", operation_id="change_own_password", openapi_extra=build_policy("viewer")
)
def change_own_password(context: Context, body: JsonBody[PasswordChangeRequest]) -> None:
    """Change the caller's password, and end the caller's other sessions.

    A wrong `current` is audited, and is throttled together with failed logins.
    """
    name = context.principal.name
    if not (password_hash := context.access_store.get_password_hash(name)):
        raise InputError("a link or a token has no password")
    if delay := context.login_throttle.throttle_attempt(
        context.client_address, name, context.clock.get_monotonic_time()
    ):
        raise HTTPException(
            429, f"too many wrong passwords; wait {delay} seconds", {"retry-after": str(delay)}
        )
    if not verify_password(body.current, password_hash):
        write_audit_entry(context, "failed password change")
        raise InputError("that is not the current password; type it again")
    context.login_throttle.record_successful_login(context.client_address, name)
    context.access_store.change_own_password(
        name, password_hash, hash_password(body.password), context.session_token
    )


@router.post("/access/logout", operation_id="log_out", openapi_extra=build_policy("viewer"))
def log_out(context: Context) -> None:
    """End the caller's session."""
    if not context.session_token:
        raise InputError("a token has no session to end; an admin can revoke it")
    context.access_store.delete_session(context.session_token)


@router.get("/access/sessions", operation_id="list_sessions")
def list_sessions(context: Context) -> list[Session]:
    """List the caller's sessions. An admin gets everyone's, including those of login links."""
    return context.list_sessions()


@router.delete(
    "/access/session", operation_id="revoke_session", openapi_extra=build_policy("viewer")
)
def revoke_session(context: Context, session_id: Annotated[str, Query(alias="id")]) -> None:
    """End one of the listed sessions. If it came from a login link, the link is revoked too."""
    for session in context.list_sessions():
        if session.id == session_id:
            context.access_store.revoke_session(session_id)
            context.audit_fields.update(name=session.name, address=session.address)
            return
    raise InputError(f"there is no session {session_id[:80]!r}; it may have ended already")
