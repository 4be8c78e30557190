"""A source plug-in that records its arguments in a file name and yields no frame."""

import os
import threading
from pathlib import Path


def open_source(argument, fps, /):
    Path(os.environ["SITE_DIRECTORY"], f"opened-{argument}-{fps}").touch()
    threading.Event().wait()
    yield
