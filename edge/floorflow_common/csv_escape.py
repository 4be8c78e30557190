"""Protection against formula injection through user-supplied text in CSV files."""


def escape_csv_formula(value: str) -> str:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
