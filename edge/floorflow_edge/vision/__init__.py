"""Depth frame analysis: floor estimation, person detection and camera health monitoring."""
