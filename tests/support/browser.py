"""Chromium, monitored for console errors and for requests to any origin but the hub's."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PAGE_PATHS = (
    "/",
    "/history",
    "/trends",
    "/behaviour",
    "/alerts",
    "/health",
    "/setup",
    "/feeds",
    "/access",
)
PHONE_VIEWPORT = {"width": 390, "height": 800}


@contextmanager
def open_browser_page(chromium, link):
    """Yield a page at `link`. Its `errors` must be empty on exit; a test removes expected ones."""
    origin = link.partition("/login")[0]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        # A zone that is not the site's, so that a time shown in the browser's own would be wrong.
        viewport = {"width": 1440, "height": 900}
        page = browser.new_page(base_url=origin, viewport=viewport, timezone_id="Pacific/Chatham")
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        page.errors = []

        def check_request(request):
            """Record a request to another origin as an error."""
            if not request.url.removeprefix("blob:").startswith((f"{origin}/", "data:")):
                page.errors.append(f"outside request: {request.url}")

        def check_console_message(message):
            """Record a console error or warning."""
            if message.type in ("error", "warning"):
                page.errors.append(message.text)

        page.on("request", check_request)
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("console", check_console_message)
        page.goto(link)
        try:
            yield page
        finally:
            assert page.errors == []


def load_page(page, path):
    """Go to `path`, wait for it to render, and assert that it shows no raw JavaScript value."""
    page.goto(path)
    page.wait_for_selector("main[data-ready] :is(.card, .empty)")
    text = page.inner_text("main")
    assert not [word for word in ("undefined", "null", "NaN", "[object") if word in text], text


def submit_dialog(page, verb="Save", **values):
    """Fill in the open dialog's fields, click the button `verb`, and wait for it to close."""
    dialog = page.locator("dialog").element_handle()
    for name, value in values.items():
        field = dialog.query_selector(f"[name={name}]")
        if value is True:
            field.check()
        elif field.evaluate("field => field.tagName") == "SELECT":
            field.select_option(value)
        else:
            field.fill(str(value))
    page.locator("dialog").get_by_role("button", name=verb, exact=True).click()
    dialog.wait_for_element_state("hidden")


def click_button(container, text):
    """Click the first button in `container` that is labeled `text`."""
    container.get_by_role("button", name=text, exact=True).first.click()


def find_tile(page, title):
    """Return a locator for the tile with the heading `title`."""
    return page.locator(".tile").filter(has=page.get_by_role("heading", name=title, exact=True))
