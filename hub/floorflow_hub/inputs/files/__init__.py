"""Readers for files of positions."""
