"""Deny-by-default authentication, CSRF protection and security headers for every request."""

import hashlib
import hmac

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from floorflow_hub.storage.access import CLI_PRINCIPAL, Principal
from floorflow_hub.web.context import AppContext, RequestContext, get_client_address
from floorflow_hub.web.errors import build_error_response
from floorflow_hub.web.rendering import build_login_response

PUBLIC_PATHS = "/healthz", "/login"
SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
}


def build_cookie_name(web_key: str) -> str:
    """Build a session cookie name that is unique to this hub.

    Cookies are not isolated by port, and two hubs may be reached through one host.
    """
    return f"floorflow-{hashlib.sha256(web_key.encode()).hexdigest()[:8]}"


def compute_csrf_token(session_token: str) -> str:
    """Compute the value that a session must send in the X-CSRF-Token header."""
    return hmac.new(session_token.encode(), b"csrf", "sha256").hexdigest()


class AuthMiddleware:
    """Authenticates each request outside `PUBLIC_PATHS`, before routing, and adds the headers."""

    def __init__(self, app: ASGIApp, context: AppContext) -> None:
        self._app = app
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if scope["path"].startswith("/static/"):  # Cached, but revalidated at each use.
                    headers["cache-control"] = "private, no-cache"
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        is_public = scope["path"] in PUBLIC_PATHS
        rejection = None if is_public else await run_in_threadpool(self._check_request, scope)
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> Response | None:
        """Attach a `RequestContext` to a valid request, or return the response that rejects it."""
        request = Request(scope)
        principal, session_token = self._authenticate_request(request)
        if not principal:
            if "text/html" in request.headers.get("accept", ""):
                return build_login_response(401)
            return build_error_response(
                401,
                "log in, or give an API token as a bearer token",
                {"www-authenticate": "Bearer"},
            )
        if session_token and request.method not in ("GET", "HEAD"):
            csrf_token = request.headers.get("x-csrf-token", "").encode()
            if not hmac.compare_digest(csrf_token, compute_csrf_token(session_token).encode()):
                return build_error_response(
                    403, "this request did not come from the dashboard; reload the page"
                )
        request.state.context = RequestContext(
            **vars(self._context),
            settings=self._context.controller.settings,
            principal=principal,
            client_address=get_client_address(request),
            session_token=session_token,
        )
        return None

    def _authenticate_request(self, request: Request) -> tuple[Principal | None, str | None]:
        """Return the principal of the bearer token or else the cookie, and any session token."""
        store = self._context.access_store
        web_key = self._context.web_key
        now = self._context.clock.get_utc_time()
        address = get_client_address(request)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if hmac.compare_digest(token.encode(), web_key.encode()):
                return CLI_PRINCIPAL, None
            return store.authenticate_token(token, now, address), None
        if token := request.cookies.get(build_cookie_name(web_key), ""):
            return store.authenticate_session(token, now, address), token
        return None, None
