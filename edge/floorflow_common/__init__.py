"""The node-to-hub protocol, and utilities that the node, hub and simulator share."""
