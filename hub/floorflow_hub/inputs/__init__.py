"""Sources of positions: camera nodes and files."""
