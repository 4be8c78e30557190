"""Progress reporting on standard error: a bar on a terminal, or else periodic lines."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

LOG_INTERVAL_SECONDS = 5.0


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Show `title` while the block runs, and yield a callback that takes the completed fraction.

    A short task leaves no output, so an error message is the only line on the screen.
    """
    console = Console(stderr=True)
    if console.is_terminal:
        columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn()
        with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as bar:
            task = bar.add_task("", total=None)
            yield lambda fraction: bar.update(task, total=1, completed=fraction)
        return

    stop_event = threading.Event()
    fractions = deque[float](maxlen=1)

    def log_progress() -> None:
        """Print the latest fraction periodically until `stop_event` is set."""
        while not stop_event.wait(LOG_INTERVAL_SECONDS):
            console.out(f"{title}: {fractions[0]:.0%}" if fractions else title, highlight=False)

    threading.Thread(target=log_progress, daemon=True).start()
    try:
        yield fractions.append
    finally:
        stop_event.set()
