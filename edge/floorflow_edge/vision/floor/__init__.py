"""Floor plane estimation."""
