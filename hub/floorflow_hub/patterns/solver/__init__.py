"""Equation 5 of the people-flow paper: each map as a convex combination of the others."""
