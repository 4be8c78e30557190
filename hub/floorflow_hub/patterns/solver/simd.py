"""Fixed-width float32 vectors for Numba kernels.

Numba's automatic vectorization cannot keep a block of accumulators in registers, and it changes the
order of sums. These functions compile to portable LLVM vector instructions in a fixed order. Their
Python bodies define the results, and run only with NUMBA_DISABLE_JIT. Vectors support + - * / and
`abs`, and a scalar operand is broadcast. Loads and stores have no bounds checks.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model
from numpy.typing import NDArray

from floorflow_common.array_types import AnyArray, Float32Array

type Vector = Float32Array
type Index = tuple[int | np.integer, ...]

_INT32 = ir.IntType(32)


def load(array: Float32Array, index: Index, lane_count: int) -> Vector:
    """Return `lane_count` (a constant) consecutive elements of `array`, starting at `index`."""
    return _slice_lanes(array, index, lane_count).copy()


def store(array: Float32Array, index: Index, vector: Vector) -> None:
    """Write `vector` to consecutive elements of `array`, starting at `index`."""
    _slice_lanes(array, index, len(vector))[:] = vector


def create_zeros(lane_count: int) -> Vector:
    """Return a vector of `lane_count` (a constant) zeros."""
    return np.zeros(lane_count, np.float32)


def multiply_add(left: Vector | float, right: Vector | float, addend: Vector) -> Vector:
    """Return left * right + addend, fused where the processor can."""
    return left * right + addend


def clip(vector: Vector, lower: float, upper: float) -> Vector:
    """Limit each lane to [lower, upper]. NaN becomes `lower`."""
    return np.fmin(np.fmax(vector, lower), upper)


def sum_lanes(vector: Vector) -> np.float32:
    """Return the pairwise sum of the lanes."""
    return vector.sum()


def min_lanes(vector: Vector) -> np.float32:
    """Return the minimum of the lanes."""
    return vector.min()


def find_lanes_below(vector: Vector, limit: float) -> np.uint64:
    """Return the bit mask of those of 64 lanes that are under `limit`."""
    return np.packbits(vector < np.float32(limit), bitorder="little").view(np.uint64)[0]


def count_trailing_zeros(mask: np.uint64) -> np.uint64:
    """Return the index of the lowest set bit of `mask`."""
    return np.uint64((int(mask) & -int(mask)).bit_length() - 1)


def prefetch(array: AnyArray, index: Index) -> None:
    """Start loading the cache line of `array[index]`."""


def multiply_add_pairs(
    pairs: NDArray[np.int32], index: Index, factors: np.int32, addend: Vector
) -> Vector:
    """Add the dot product of the int16 pair `factors` with each int16 pair from `index` on.

    The lanes of `addend` and of the result hold int32 bits; see `convert_integers`.
    """
    values = _slice_lanes(pairs, index, len(addend)).view(np.int16).reshape(-1, 2)
    products = values @ np.array([factors]).view(np.int16).astype(np.int32)
    return (addend.view(np.int32) + products).view(np.float32)


def convert_integers(vector: Vector) -> Vector:
    """Convert lanes that hold int32 bits to float32."""
    return vector.view(np.int32).astype(np.float32)


def _slice_lanes(array: AnyArray, index: Index, lane_count: int) -> AnyArray:
    return array[*index[:-1], index[-1] : index[-1] + lane_count]


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"float32x{lane_count}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(
            manager, vector_type, ir.VectorType(ir.FloatType(), vector_type.lane_count)
        )


class _Emitter:
    """Emits the LLVM instructions of one call."""

    def __init__(
        self, context: Any, builder: Any, signature: Any, arguments: Sequence[Any]
    ) -> None:
        self._context, self.builder, self._signature = context, builder, signature
        self.arguments = arguments
        self.result_type = context.get_value_type(signature.return_type)

    def get_pointer(self, vector_type: Any) -> Any:
        """Return the address of the first argument at the index in the second."""
        context, builder = self._context, self.builder
        array_type, index_types = self._signature.args[:2]
        array = context.make_array(array_type)(context, builder, self.arguments[0])
        index = [
            context.cast(builder, value, value_type, types.intp)
            for value, value_type in zip(
                cgutils.unpack_tuple(builder, self.arguments[1]), index_types, strict=True
            )
        ]
        pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
        return builder.bitcast(pointer, vector_type.as_pointer())

    def get_vectors(self) -> list[Any]:
        """Return the arguments, with scalars converted to float32 and broadcast."""
        return [
            value
            if isinstance(value_type, _VectorType)
            else self.broadcast(self._context.cast(self.builder, value, value_type, types.float32))
            for value, value_type in zip(self.arguments, self._signature.args, strict=True)
        ]

    def broadcast(self, scalar: Any) -> Any:
        """Return a vector as wide as the vector arguments, with `scalar` in each lane."""
        empty = ir.Constant(ir.VectorType(scalar.type, 1), None)
        vector = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.shuffle(vector, [0] * _find_vector_type(*self._signature.args).lane_count)

    def shuffle(self, vector: Any, lanes: Sequence[int]) -> Any:
        """Return the `lanes` of `vector`."""
        mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(vector, vector, mask)

    def select(self, comparison: str, left: Any, right: Any) -> Any:
        """Return `left` in the lanes where the comparison holds, and `right` in the others."""
        return self.builder.select(self.builder.fcmp_ordered(comparison, left, right), left, right)

    def call_intrinsic(self, name: str) -> Any:
        """Call the elementwise LLVM intrinsic `name` on the arguments."""
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(self.result_type, [self.result_type] * len(self.arguments)),
            f"llvm.{name}.v{self.result_type.count}f32",
        )
        return self.builder.call(function, self.get_vectors())

    def reduce(self, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the halves of the argument until one lane is left."""
        (vector,) = self.arguments
        while half := vector.type.count // 2:
            vector = combine(
                self.shuffle(vector, range(half)), self.shuffle(vector, range(half, 2 * half))
            )
        return self.builder.extract_element(vector, _INT32(0))


def _emit_store(emitter: _Emitter) -> None:
    vector = emitter.arguments[2]
    emitter.builder.store(vector, emitter.get_pointer(vector.type), align=4)


def _emit_clip(emitter: _Emitter) -> Any:
    vector, lower, upper = emitter.get_vectors()
    return emitter.select("<", emitter.select(">", vector, lower), upper)


def _emit_multiply_add_pairs(emitter: _Emitter) -> Any:
    """Emit the pattern that LLVM compiles to `pmaddwd` on x86."""
    builder, lane_count = emitter.builder, emitter.result_type.count
    narrow_type = ir.VectorType(ir.IntType(16), 2 * lane_count)
    wide_type = ir.VectorType(_INT32, 2 * lane_count)
    values = builder.load(emitter.get_pointer(narrow_type), align=4, typ=narrow_type)
    factors = builder.bitcast(emitter.broadcast(emitter.arguments[2]), narrow_type)
    products = builder.mul(builder.sext(values, wide_type), builder.sext(factors, wide_type))
    sums = builder.add(*(emitter.shuffle(products, range(i, 2 * lane_count, 2)) for i in (0, 1)))
    addend = builder.bitcast(emitter.arguments[3], sums.type)
    return builder.bitcast(builder.add(addend, sums), emitter.result_type)


def _emit_find_lanes_below(emitter: _Emitter) -> Any:
    is_below = emitter.builder.fcmp_ordered("<", *emitter.get_vectors())
    return emitter.builder.bitcast(is_below, emitter.result_type)


def _emit_prefetch(emitter: _Emitter) -> None:
    pointer = emitter.get_pointer(ir.IntType(8))
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(
        emitter.builder.module, function_type, "llvm.prefetch.p0"
    )
    # The constants select a read, all cache levels and the data cache.
    emitter.builder.call(function, [pointer, _INT32(0), _INT32(3), _INT32(1)])


def _emit_convert_integers(emitter: _Emitter) -> Any:
    integer_type = ir.VectorType(_INT32, emitter.result_type.count)
    integers = emitter.builder.bitcast(emitter.arguments[0], integer_type)
    return emitter.builder.sitofp(integers, emitter.result_type)


def _find_vector_type(*argument_types: Any) -> Any:
    return next((item for item in argument_types if isinstance(item, _VectorType)), None)


def _build_vector_type(*argument_types: Any) -> _VectorType | None:
    """Return the type whose lane count is the last argument, if that is a constant."""
    lane_count = argument_types[-1]
    return _VectorType(lane_count.literal_value) if isinstance(lane_count, types.Literal) else None


def _register(
    function: Callable[..., Any],
    emit: Callable[[_Emitter], Any],
    infer_type: Callable[..., Any] = _find_vector_type,
    patterns: Sequence[Sequence[Any]] = ((types.VarArg(types.Any),),),
) -> None:
    """Compile calls of `function` whose argument types match one of `patterns` with `emit`."""

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(_Emitter(context, builder, signature, arguments)) or context.get_dummy_value()

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, argument_types: Sequence[Any], _: Any) -> Any:
            result_type = infer_type(*argument_types)
            return None if result_type is None else result_type(*argument_types)

    infer_global(function)(Template)
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower_call)


_register(
    load,
    lambda e: e.builder.load(e.get_pointer(e.result_type), align=4, typ=e.result_type),
    _build_vector_type,
)
_register(store, _emit_store, lambda *_: types.none)
_register(create_zeros, lambda e: ir.Constant(e.result_type, None), _build_vector_type)
_register(multiply_add, lambda e: e.call_intrinsic("fmuladd"))
_register(clip, _emit_clip)
_register(sum_lanes, lambda e: e.reduce(e.builder.fadd), lambda _: types.float32)
_register(min_lanes, lambda e: e.reduce(lambda a, b: e.select("<", a, b)), lambda _: types.float32)
_register(find_lanes_below, _emit_find_lanes_below, lambda *_: types.uint64)
_register(
    count_trailing_zeros,
    lambda e: e.builder.cttz(*e.arguments, cgutils.true_bit),
    lambda _: types.uint64,
)
_register(prefetch, _emit_prefetch, lambda *_: types.none)
_register(multiply_add_pairs, _emit_multiply_add_pairs)
_register(convert_integers, _emit_convert_integers)
_register(abs, lambda e: e.call_intrinsic("fabs"), patterns=[(_VectorType,)])
for _function, _emit in {
    operator.add: lambda e: e.builder.fadd(*e.get_vectors()),
    operator.sub: lambda e: e.builder.fsub(*e.get_vectors()),
    operator.mul: lambda e: e.builder.fmul(*e.get_vectors()),
    operator.truediv: lambda e: e.builder.fdiv(*e.get_vectors()),
}.items():
    _register(
        _function,
        _emit,
        patterns=[
            (_VectorType, _VectorType),
            (_VectorType, types.Number),
            (types.Number, _VectorType),
        ],
    )
