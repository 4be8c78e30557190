"""The login routes: by password, or by a signed link that a command on the hub prints."""

import threading
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.storage.access import LINK_PRINCIPAL
from floorflow_hub.storage.audit_log import FAILED_LOGIN_ACTION
from floorflow_hub.web.context import AppContext, get_client_address
from floorflow_hub.web.errors import read_body
from floorflow_hub.web.rendering import build_login_response

from .credentials import hash_password, is_hash_outdated, verify_link_token, verify_password
from .middleware import build_cookie_name

MAX_CONCURRENT_LOGIN_COUNT = 8  # Each occupies a worker thread, which the dashboards also need.
MAX_FORM_BYTES = 8192


def create_login_router(context: AppContext) -> APIRouter:
    """Create the router for /login."""
    router = APIRouter(include_in_schema=False)
    throttle = context.login_throttle
    access_store = context.access_store
    login_semaphore = threading.Semaphore(MAX_CONCURRENT_LOGIN_COUNT)

    def audit_login(request: Request, user_name: str, action: str) -> None:
        """Write a login attempt to the audit log."""
        access_store.write_audit_entry(
            user_name, get_client_address(request), action, context.clock.get_utc_time()
        )

    def complete_login(request: Request, user_name: str, session_token: str) -> Response:
        """Audit a new session, and return a redirect to the dashboard that sets its cookie."""
        audit_login(request, user_name, "log in")
        response = RedirectResponse("/", 303)
        response.set_cookie(
            build_cookie_name(context.web_key),
            session_token,
            max_age=400 * SECONDS_PER_DAY,  # The browsers' limit. The session expires on the hub.
            httponly=True,
            secure=request.url.scheme == "https",
        )
        return response

    def authenticate_user(request: Request, user_name: str, password: str) -> Response | None:
        """Start a session if `password` is correct. Otherwise audit the failure."""
        password_hash = access_store.get_password_hash(user_name)
        if verify_password(password, password_hash) and password_hash:
            session_token = access_store.create_session(
                user_name, password_hash, context.clock.get_utc_time(), get_client_address(request)
            )
            if session_token:
                if is_hash_outdated(password_hash):
                    new_hash = hash_password(password)
                    access_store.upgrade_password_hash(user_name, password_hash, new_hash)
                return complete_login(request, user_name, session_token)
            # The hash was replaced meanwhile, by a password reset or by another login's upgrade.
            return authenticate_user(request, user_name, password)
        # An unknown name is not logged, since it may be a password typed in the wrong field.
        audit_login(request, user_name if password_hash else "(unknown)", FAILED_LOGIN_ACTION)
        return None

    @router.get("/login")
    def log_in_with_link(
        request: Request, token: Annotated[str | None, Query(alias="key")] = None
    ) -> Response:
        """Log in with a link's token, or return the login form if there is none."""
        if token is None:
            return build_login_response(200)
        now = context.clock.get_utc_time()
        if not (expires_at := verify_link_token(context.web_key, token, now)):
            return build_login_response(401, "That link is wrong or has expired.")
        address = get_client_address(request)
        if not (session_token := access_store.create_link_session(token, expires_at, now, address)):
            audit_login(request, LINK_PRINCIPAL.name, FAILED_LOGIN_ACTION)
            return build_login_response(401, "That link has been revoked.")
        return complete_login(request, LINK_PRINCIPAL.name, session_token)

    @router.post("/login")
    async def log_in_with_password(request: Request) -> Response:
        """Log in with the form's name and password, unless the attempt is throttled."""
        if _is_cross_origin(request):
            return build_login_response(403, "That form came from another site.")
        form = dict(parse_qsl((await read_body(request, MAX_FORM_BYTES)).decode(errors="replace")))
        user_name = form.get("name", "").strip()[:100]
        address = get_client_address(request)
        if not login_semaphore.acquire(blocking=False):
            return build_login_response(429, retry_seconds=1)
        try:
            if delay := throttle.throttle_attempt(
                address, user_name, context.clock.get_monotonic_time()
            ):
                return build_login_response(429, retry_seconds=delay)
            response = await run_in_threadpool(
                authenticate_user, request, user_name, form.get("password", "")
            )
        finally:
            login_semaphore.release()
        if not response:
            return build_login_response(401, "That name and password do not match.")
        throttle.record_successful_login(address, user_name)
        return response

    return router


def _is_cross_origin(request: Request) -> bool:
    """Return whether the Sec-Fetch-Site header, or else Origin, indicates another origin."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
