"""The steps of scripts/build_packages.py."""
