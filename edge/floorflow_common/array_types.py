"""NumPy array annotations, one for each dtype. Docstrings give the shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type BoolArray = NDArray[np.bool]
type Complex128Array = NDArray[np.complex128]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type Int8Array = NDArray[np.int8]
type Int16Array = NDArray[np.int16]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
type UInt8Array = NDArray[np.uint8]
type UInt16Array = NDArray[np.uint16]
type StrArray = NDArray[np.str_]

# For code that really receives several dtypes.
type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]
type AnyArray = NDArray[Any]
