"""Numerical code that turns detections into metrics. It does no I/O."""
