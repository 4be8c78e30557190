"""Rendering of the two HTML templates. The dashboard's scripts build all other content."""

import base64
import hashlib

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
)
# Static files need authentication, so the login page has an inline style sheet.
_LOGIN_STYLE = _TEMPLATES.get_template("login.css").render()
_LOGIN_STYLE_HASH = base64.b64encode(hashlib.sha256(_LOGIN_STYLE.encode()).digest()).decode()
_LOGIN_CSP = (
    f"default-src 'none'; style-src 'sha256-{_LOGIN_STYLE_HASH}'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def build_login_response(
    status_code: int, error_message: str | None = None, *, retry_seconds: int = 0
) -> HTMLResponse:
    """Build a response with the login form. `retry_seconds` tells a throttled client to wait."""
    return HTMLResponse(
        _TEMPLATES.get_template("login.html").render(
            style=_LOGIN_STYLE, error_message=error_message, retry_seconds=retry_seconds
        ),
        status_code,
        {"content-security-policy": _LOGIN_CSP}
        | ({"retry-after": str(retry_seconds)} if retry_seconds else {}),
    )


def render_dashboard_page(**variables: object) -> str:
    """Render templates/dashboard.html with `variables`."""
    return _TEMPLATES.get_template("dashboard.html").render(variables)
