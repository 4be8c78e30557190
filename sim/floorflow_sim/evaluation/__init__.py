"""Accuracy measurements against simulated or labeled ground truth."""
