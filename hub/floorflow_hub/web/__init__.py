"""The hub's HTTP interface: the dashboard and the REST API, both of which need authentication."""
