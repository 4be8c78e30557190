"""The HTML report and its CSV files."""
