"""The node, which detects people in depth frames and sends their floor positions to the hub."""
