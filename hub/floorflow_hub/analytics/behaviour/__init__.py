"""The hierarchical Bayesian crowd model: learned zones, routes, valence and crowd states."""
