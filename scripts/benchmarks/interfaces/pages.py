"""Benchmarks of the load time of the dashboard's pages. They need `chromium` on the PATH."""

import shutil
from collections.abc import Iterator

import numpy as np
from playwright.sync_api import sync_playwright

from floorflow_hub.web.pages import PAGE_TITLES

from .measure import REPEAT_COUNT, BenchmarkResult, read_peak_megabytes, reset_peak_memory

# Returns the milliseconds until the page was rendered and each URL had its first response.
LOAD_TIME_SCRIPT = """async () => {
    await new Promise((resolve) => setTimeout(resolve, 1200));
    const urls = new Set(), firstRequests = performance.getEntriesByType("resource")
        .filter(({ name }) => !urls.has(name) && urls.add(name));
    return Math.max(window.renderTime, ...firstRequests.map((entry) => entry.responseEnd));
}"""
# Sets `window.renderTime` at the first animation frame after the page has a card.
RENDER_OBSERVER_SCRIPT = """new MutationObserver(() => {
    if (!window.renderTime && document.querySelector("main[data-ready] .card"))
        requestAnimationFrame(() => (window.renderTime ??= performance.now()));
}).observe(document, { subtree: true, childList: true, attributes: true })"""


def benchmark_pages(login_url: str, hub_pid: int) -> Iterator[BenchmarkResult]:
    """Yield each page's median load time in Chromium, with the peak memory of the hub's process."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script(RENDER_OBSERVER_SCRIPT)
        page.goto(login_url)
        for name, title in PAGE_TITLES.items():
            reset_peak_memory(hub_pid)
            durations = []
            for _ in range(REPEAT_COUNT):
                # The page "now" is served at the root path.
                page.goto(login_url.partition("login")[0] + name.removeprefix("now"))
                durations.append(page.evaluate(LOAD_TIME_SCRIPT) / 1000)
            yield BenchmarkResult(
                f"The page {title}", float(np.median(durations)), read_peak_megabytes(hub_pid)
            )
