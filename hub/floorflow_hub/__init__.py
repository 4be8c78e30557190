"""The hub: centroids in, maps, configurations and rare events out."""
