"""The exception type for errors that are shown to the user without a traceback."""


class InputError(ValueError):
    """Invalid input. The message is one line that names the cause and the remedy."""


class DiskError(InputError):
    """A file cannot be opened or written, because its disk is full, read-only or failing."""
