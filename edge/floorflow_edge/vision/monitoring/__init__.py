"""Camera health: the visible floor region, and detection of a moved or covered camera."""
