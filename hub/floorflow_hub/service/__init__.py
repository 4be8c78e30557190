"""The single-writer main loop, its call queue and its background jobs."""
