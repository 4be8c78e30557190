"""Prefetching on a worker thread, and cooperative tasks written as generators."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

# A long task that yields often, so that it never blocks the hub's main loop for long.
type Steps[T] = Generator[None, None, T]


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yield from `items` while a worker thread computes the next item.

    `items` must not yield None, which is the end-of-iteration sentinel.
    """
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def run_to_completion[T](steps: Steps[T]) -> T:
    """Exhaust the generator `steps` and return its return value."""
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value
