"""Simulated sites and the crowds that walk through them."""
