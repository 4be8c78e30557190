"""The node service: camera processes, the spool and the uplink to the hub."""
