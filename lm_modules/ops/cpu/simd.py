"""Explicit SIMD vectors for Numba, whose own vectoriser gives up on loops over many arrays, or with an `exp`.

Inside a kernel a tensor is a `Pointer` `p`. `p + i` moves it, `p[i]` is the `Vector` of LANES floats that starts at
element i, and `splat(p, i)` is element i in every lane. Vectors take + - * /, with each other and with numbers.
LLVM splits them into whatever registers the processor has. Nothing checks bounds.

Vectors are float32. A pointer to bfloat16 widens what it loads, and rounds what it stores.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from . import LANES

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Matrix = tuple[Pointer, int]  # Its first element, and the distance between its rows.

# Decorators for the functions that kernels call.
inline = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
noinline = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


# The types, for Numba and for LLVM.

INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(INT32, LANES)
_BFLOAT16S = ir.VectorType(ir.IntType(16), LANES)


class VectorType(types.Type):
    llvm = _FLOATS


class PointerType(types.Type):
    llvm = ir.FloatType().as_pointer()


class BFloat16PointerType(PointerType):
    llvm = ir.IntType(16).as_pointer()


@register_model(VectorType)
@register_model(BFloat16PointerType)
@register_model(PointerType)
class _DataModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm)


vector = VectorType(f"vector{LANES}")
float32_pointer = PointerType("float32_pointer")
bfloat16_pointer = BFloat16PointerType("bfloat16_pointer")


# The operators. A function with the arguments (context, builder, signature, values) emits LLVM code.


def _broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments, with each number put in every lane."""
    vectors = []
    for numba_type, value in zip(signature.args, values, strict=True):
        if numba_type != vector:
            value = _broadcast(builder, context.cast(builder, value, numba_type, types.float32))
        vectors.append(value)
    return vectors


def _call_llvm(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values, **options)


def _vector_address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _to_bfloat16(builder: Any, x: Any) -> Any:
    """Round to the nearest, and a tie to the even one, as torch does."""
    one, sixteen, half, nan = (_INTS([number] * LANES) for number in (1, 16, 0x7FFF, 0x7FC00000))
    bits = builder.bitcast(x, _INTS)
    bits = builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one))
    bits = builder.select(builder.fcmp_unordered("uno", x, x), nan, bits)
    return builder.trunc(builder.lshr(bits, sixteen), _BFLOAT16S)


def _to_float32(builder: Any, stored: Any) -> Any:
    if stored.type == _FLOATS:
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _INTS([16] * LANES)), _FLOATS)


def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _to_float32(builder, builder.load(_vector_address(builder, *values), align=2))


def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, index, x = values
    address = _vector_address(builder, pointer, index)
    if address.type.pointee != _FLOATS:
        x = _to_bfloat16(builder, x)
    builder.store(x, address, align=2)
    return context.get_dummy_value()


def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


def _overload(function: Callable[..., Any], result: Any, classes: tuple[type, ...], emit: Callable[..., Any]) -> None:
    """Define an operator for arguments of these classes. A `result` of None is the type of the first argument."""

    def result_type(*given: Any) -> Any:
        if all(map(isinstance, given, classes)):
            return result or given[0]
        return None

    # Numba reads the typer's signature, so it cannot take *args.
    typers = {2: lambda a, b: result_type(a, b), 3: lambda a, b, c: result_type(a, b, c)}
    type_callable(function)(lambda context: typers[len(classes)])
    lower_builtin(function, *classes)(emit)


def _overload_arithmetic(instruction: str, *functions: Callable[..., Any]) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Products may fuse with sums. Nothing may be reordered: RWKV-4 and `exp` rely on where rounding happens.
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, values), flags=["contract"])

    for function in functions:
        for classes in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            _overload(function, vector, classes, emit)


_overload_arithmetic("fadd", operator.add, operator.iadd)
_overload_arithmetic("fsub", operator.sub, operator.isub)
_overload_arithmetic("fmul", operator.mul)
_overload_arithmetic("fdiv", operator.truediv)
_overload(operator.add, None, (PointerType, types.Integer), _advance)
_overload(operator.getitem, vector, (PointerType, types.Integer), _load)
_overload(operator.setitem, types.none, (PointerType, types.Integer, VectorType), _store)


# Functions for kernels. Each intrinsic returns its signature and the function that emits its code.


@intrinsic
def zero(typing: Any) -> Any:
    return vector(), lambda *_: _FLOATS(None)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """The vector 0, 1, 2..."""
    return vector(), lambda *_: _FLOATS([float(lane) for lane in range(LANES)])


@intrinsic
def splat(typing: Any, pointer: Pointer, index: Any) -> Any:
    """One float32 element in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(builder, builder.load(builder.gep(values[0], [values[1]])))

    return vector(float32_pointer, types.int64), emit


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _broadcast(builder, builder.trunc(count, INT32)))


@intrinsic
def load_first(typing: Any, pointer: Pointer, index: Any, count: Any) -> Any:
    """`pointer[index]`, of which only `count` lanes are read. The others are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, mask = _vector_address(builder, *values[:2]), _first_lanes(builder, values[2])
        stored = address.type.pointee
        name = f"llvm.masked.load.v{LANES}{'f32' if stored == _FLOATS else 'i16'}.p0"
        return _to_float32(builder, _call_llvm(builder, name, stored, address, INT32(2), mask, stored(None)))

    return vector(pointer, types.int64, types.int64), emit


@intrinsic
def store_first(typing: Any, pointer: Pointer, index: Any, count: Any, x: Vector) -> Any:
    """`pointer[index] = x` in float32, of which only `count` lanes are written."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, mask = _vector_address(builder, *values[:2]), _first_lanes(builder, values[2])
        _call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), values[3], address, INT32(2), mask)
        return context.get_dummy_value()

    return types.none(float32_pointer, types.int64, types.int64, vector), emit


@intrinsic
def is_nonzero(typing: Any, pointer: Pointer, index: Any) -> Any:
    """Whether one float32 element is other than 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fcmp_ordered("!=", builder.load(builder.gep(values[0], [values[1]])), ir.FloatType()(0))

    return types.boolean(float32_pointer, types.int64), emit


@intrinsic
def if_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a < b, else `otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, then, otherwise = _as_vectors(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return vector(a, b, then, otherwise), emit


@intrinsic
def sqrt(typing: Any, x: Vector) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_llvm(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, values[0])

    return vector(vector), emit


@intrinsic
def sum_lanes(typing: Any, x: Vector) -> Any:
    """The sum of the lanes, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, scalar = f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType()
        return _broadcast(builder, _call_llvm(builder, name, scalar, scalar(-0.0), values[0], fastmath=["reassoc"]))

    return vector(vector), emit


@intrinsic
def swap_halves(typing: Any, x: Vector) -> Any:
    """The second half of the lanes, then the first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        order = _INTS([(lane + LANES // 2) % LANES for lane in range(LANES)])
        return builder.shuffle_vector(values[0], values[0], order)

    return vector(vector), emit


@intrinsic
def _prefetch_line(typing: Any, pointer: Pointer) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(values[0], cgutils.voidptr_t)
        for_reading, in_every_cache, as_data = INT32(0), INT32(3), INT32(1)
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, in_every_cache, as_data)
        return context.get_dummy_value()

    return types.none(pointer), emit


@inline
def prefetch(pointers: tuple[Pointer, ...], start: int, count: int) -> None:
    """Ask for these elements of each tensor ahead of their use. They need not exist."""
    for pointer in pointers:
        for i in range(start, start + count, 16):
            _prefetch_line(pointer + i)


@intrinsic
def _as_exponent(typing: Any, x: Vector) -> Any:
    """The floats whose exponent fields are the lowest bits of x."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.shl(builder.bitcast(values[0], _INTS), _INTS([23] * LANES))
        return builder.bitcast(bits, _FLOATS)

    return vector(vector), emit


_ROUNDER = 1.5 * 2**23 + 127  # Adding this rounds a float32 to an integer, and leaves that + 127 in its lowest bits.
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # So few bits that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


@inline
def exp(x: Vector) -> Vector:
    """Within 2 units of the last place. It is 0 below -87.7, stops growing at 88, and keeps a NaN."""
    x = if_less(x, -88.0, -88.0, if_less(88.0, x, 88.0, x))
    rounded = x * _LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW  # exp(x) = 2ⁿ exp(r), with |r| < 0.35
    series = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * series)))) * _as_exponent(rounded)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@intrinsic
def _transpose(typing: Any, square: Pointer) -> Any:
    """Transpose a float32 matrix [LANES, LANES] in place, a quarter at a time: that much fits in the registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half = LANES // 2
        half_row = ir.VectorType(ir.FloatType(), half)
        # The shuffles that interleave the first halves, and the second halves, of two rows.
        interleave_low = ir.VectorType(INT32, half)([i // 2 + i % 2 * half for i in range(half)])
        interleave_high = ir.VectorType(INT32, half)([half // 2 + i // 2 + i % 2 * half for i in range(half)])

        def address(row: int, column: int) -> Any:
            return builder.bitcast(builder.gep(values[0], [INT32(row * LANES + column)]), half_row.as_pointer())

        def load_transposed(row: int, column: int) -> list[Any]:
            rows = [builder.load(address(row + i, column), align=4) for i in range(half)]
            for _ in range(half.bit_length() - 1):
                pairs = zip(rows[: half // 2], rows[half // 2 :], strict=True)
                rows = []
                for upper, lower in pairs:
                    rows.append(builder.shuffle_vector(upper, lower, interleave_low))
                    rows.append(builder.shuffle_vector(upper, lower, interleave_high))
            return rows

        # The two quarters off the diagonal trade places, so both are loaded before either is stored.
        for corners in [(0, 0)], [(half, half)], [(0, half), (half, 0)]:
            quarters = [load_transposed(row, column) for row, column in corners]
            for (row, column), rows in zip(corners, quarters, strict=True):
                for i, x in enumerate(rows):
                    builder.store(x, address(column + i, row), align=4)
        return context.get_dummy_value()

    return types.none(float32_pointer), emit


@noinline
def load_transposed(panel: Pointer, source: Matrix, N: int, rows: int) -> None:
    """Copy `source` [rows, N] into `panel` [N, LANES], transposed, and pad it with zeros to whole squares."""
    start, stride = source
    for n in range(0, N, LANES):
        for i in range(LANES):
            panel[(n + i) * LANES] = load_first(start, i * stride + n, N - n if i < rows else 0)
        _transpose(panel + n * LANES)


@noinline
def store_transposed(target: Matrix, panel: Pointer, N: int, rows: int) -> None:
    """Copy `panel` [N, LANES] into `target` [rows, N], transposed. The panel is overwritten."""
    start, stride = target
    for n in range(0, N, LANES):
        _transpose(panel + n * LANES)
        for i in range(rows):
            start[i * stride + n] = panel[(n + i) * LANES]
