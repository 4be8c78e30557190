"""Depth rendering of rooms, people and sensor noise."""
