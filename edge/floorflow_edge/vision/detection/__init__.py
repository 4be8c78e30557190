"""Person detection in a depth frame."""
