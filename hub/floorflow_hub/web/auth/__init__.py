"""Authentication: middleware, login and credentials."""
