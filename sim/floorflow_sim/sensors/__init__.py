"""Simulated cameras and detectors."""
