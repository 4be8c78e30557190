"""Chart, calendar and floor map data, shared by the report and the API."""
