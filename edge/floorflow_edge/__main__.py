"""The entry point of `python -m floorflow_edge`."""

from .cli import main

if __name__ == "__main__":
    main()
