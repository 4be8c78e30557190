"""Reading depth frames from 16-bit grayscale PNG files, in millimeters."""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from floorflow_common.array_types import UInt16Array
from floorflow_common.errors import InputError

from .frame import DepthFrame, Intrinsics

MAX_SIDE_PIXELS = 4096
DECODER_THREAD_COUNT = 3


def read_png_frames(path: Path, intrinsics: Intrinsics | None, fps: float) -> Iterator[DepthFrame]:
    """Yield the PNG file at `path`, or those in that directory in natural sort order."""
    paths = sorted(_find_png_files(path), key=_build_natural_sort_key) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path} contains no PNG files; specify the directory of the frames")
    if intrinsics is None:
        raise InputError("PNG files contain no camera calibration; give intrinsics FX,FY,CX,CY")
    shape = None
    for index, (file_path, depth) in enumerate(zip(paths, _prefetch_images(paths), strict=True)):
        shape = shape or depth.shape
        if depth.shape != shape:
            raise InputError(
                f"{file_path} is not the size of {paths[0].name} ({shape[1]}x{shape[0]}); "
                "use one directory per camera"
            )
        if not (intrinsics.cx < shape[1] and intrinsics.cy < shape[0]):
            raise InputError(
                f"the intrinsics put the centre outside {file_path} ({shape[1]}x{shape[0]}); "
                "give FX,FY,CX,CY in that order, for this size"
            )
        yield DepthFrame(file_path.stem, index / fps, depth, 0.001, intrinsics, index / len(paths))


def _prefetch_images(paths: list[Path]) -> Iterator[UInt16Array]:
    """Yield the images in order while a thread pool decodes the next few.

    Decoding a frame takes five times as long as detecting the people in it.
    """
    with ThreadPoolExecutor(DECODER_THREAD_COUNT) as executor:
        futures = deque[Future[UInt16Array]]()
        for path in paths:
            futures.append(executor.submit(_read_depth_image, path))
            if len(futures) > DECODER_THREAD_COUNT:
                yield futures.popleft().result()
        yield from map(Future.result, futures)


def _find_png_files(directory: Path) -> Iterator[Path]:
    """Return the PNG files in `directory`, except hidden ones such as macOS's ._name.png."""
    return (
        path
        for path in directory.iterdir()
        if path.suffix.lower() == ".png" and path.name[0] != "."
    )


def _build_natural_sort_key(path: Path) -> str:
    """Zero-pad the integers in the file's name, so that 2.png sorts before 10.png."""
    return re.sub(r"(?<![.\d])\d+", lambda match: match[0].zfill(20), path.stem)


def _read_depth_image(path: Path) -> UInt16Array:
    """Decode one file. Raise InputError unless it is a 16-bit grayscale PNG of a supported size."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if max(image.size) > MAX_SIDE_PIXELS:
                raise InputError(f"{path} is over {MAX_SIDE_PIXELS} pixels a side; scale it down")
            if image.mode != "I;16":
                raise InputError(
                    f"{path} is an 8-bit or colour image; save depth as 16-bit grey, in millimetres"
                )
            return np.array(image)
    except OSError, SyntaxError, Image.DecompressionBombError:
        raise InputError(f"{path} is empty, truncated or not a PNG; replace or remove it") from None
