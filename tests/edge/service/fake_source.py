"""A source plug-in whose clock runs faster than real time, which shortens a camera's startup."""

import time
from itertools import count

import numpy as np

from floorflow_edge.sources.frame import DepthFrame, Intrinsics

FRAME_DELAY_SECONDS = 0.05


def stream_frames(path, fps):
    """Repeat the depth image in the .npz file at `path`, with timestamps 1 / `fps` apart."""
    with np.load(path) as arrays:
        depth = arrays["depth"]
        intrinsics = Intrinsics(*arrays["intrinsics"].tolist())
    start_time = time.monotonic()
    for index in count():
        yield DepthFrame(str(index), start_time + index / fps, depth, 0.001, intrinsics)
        time.sleep(FRAME_DELAY_SECONDS)
