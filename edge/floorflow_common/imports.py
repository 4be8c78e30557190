"""Imports that skip a library's unused optional dependency."""

import importlib
import sys
from typing import Any


def preload_sqlite_utils() -> None:
    """Import sqlite-utils without pandas, on which it would spend 0.3 s and 40 MB if installed."""
    if "pandas" in sys.modules:
        return
    modules: dict[str, Any] = sys.modules
    modules["pandas"] = None  # Makes its import raise ImportError.
    try:
        importlib.import_module("sqlite_utils")
    finally:
        del modules["pandas"]
