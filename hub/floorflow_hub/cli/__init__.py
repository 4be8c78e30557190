"""The `floorflow-hub` command line. `main` declares the commands; other modules implement them."""
