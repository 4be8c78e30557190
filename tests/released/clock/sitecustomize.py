"""Shift the wall clock of each Python process that has this directory on its PYTHONPATH."""

import os
import time

_OFFSET_SECONDS = float(os.environ["CLOCK_OFFSET_SECONDS"])
_get_real_time = time.time

time.time = lambda: _get_real_time() + _OFFSET_SECONDS
time.time_ns = lambda: int(time.time() * 1e9)
