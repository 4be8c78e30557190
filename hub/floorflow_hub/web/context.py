"""The services, clocks and client identity that request handlers depend on."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from fastapi import Request
from sqlite_utils import Database

from floorflow_hub.core.audit_details import Changes
from floorflow_hub.core.clock import Clock
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.service.controller import HubController
from floorflow_hub.storage.access import AccessStore, Principal
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.sessions import Session

from .login_throttle import LoginThrottle


@dataclass(frozen=True, repr=False)  # A repr would contain secrets.
class AppContext:
    """What all requests share. The web layer reads the time only through `clock`."""

    controller: HubController
    access_store: AccessStore
    web_key: str
    is_simulated: bool
    clock: Clock
    login_throttle: LoginThrottle


@dataclass(frozen=True, repr=False)
class RequestContext(AppContext):
    """The context of one authenticated request, as `AuthMiddleware` creates it."""

    settings: SiteSettings  # As they were when the request arrived.
    principal: Principal
    client_address: str
    session_token: str | None  # None with a bearer token.
    # What an endpoint adds to the detail of its audit entry, beyond its own arguments.
    audit_fields: dict[str, object] = field(default_factory=dict)
    audit_changes: Changes = field(default_factory=dict)

    def open_database(self) -> AbstractContextManager[Database]:
        """Open a read-only connection to floorflow.db. Writes go through `controller`."""
        return open_hub_database(self.controller.data_directory, is_writable=False)

    def list_sessions(self) -> list[Session]:
        """Return the sessions that the caller may see and revoke: all, or a viewer's own."""
        sessions = self.access_store.list_sessions(self.clock.get_utc_time(), self.session_token)
        is_admin = self.principal.has_permission("admin")
        return [session for session in sessions if is_admin or session.name == self.principal.name]


def get_client_address(request: Request) -> str:
    """Return the client's IP address, or an empty string if it is unknown."""
    return request.client.host if request.client else ""
