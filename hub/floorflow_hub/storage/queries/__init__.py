"""Aggregation of stored metrics over any time range."""
