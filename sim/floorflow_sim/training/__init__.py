"""Training of the node's detector models on rendered rooms. Requires the `train` extra."""
