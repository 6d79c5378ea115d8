"""Explicit vectors for Numba, whose own vectoriser gives up on loops over many arrays, or with an `exp`.

Inside a kernel a tensor is a `Floats` pointer `p`. `p + i` moves it, `p[i]` is the `Vector` of LANES floats that starts
at element i, and `spread(p, i)` is element i in every lane. Vectors take + - * /, with each other and with numbers.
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

Floats: TypeAlias = Any
Vector: TypeAlias = Any

INT32 = ir.IntType(32)
LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
LLVM_BITS = ir.VectorType(INT32, LANES)
LLVM_HALVES = ir.VectorType(ir.IntType(16), LANES)


class VectorType(types.Type):
    llvm = LLVM_VECTOR


class FloatsType(types.Type):
    llvm = ir.FloatType().as_pointer()


class HalvesType(FloatsType):
    llvm = ir.IntType(16).as_pointer()


@register_model(VectorType)
@register_model(HalvesType)
@register_model(FloatsType)
class Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm)


vector, floats, halves = VectorType(f"vector{LANES}"), FloatsType("floats"), HalvesType("halves")

# Compile a function that kernels call. A helper is copied into each caller, and a routine is not.
helper = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
routine = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, LLVM_BITS(None))


def _vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments, with each number put in every lane."""
    return [
        value if kind == vector else _broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def _address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _widened(builder: Any, stored: Any) -> Any:
    if stored.type == LLVM_VECTOR:
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, LLVM_BITS), LLVM_BITS([16] * LANES)), LLVM_VECTOR)


def _rounded(builder: Any, x: Any, address: Any) -> Any:
    """As it is stored there. To bfloat16 it goes to the nearest, and to the even one of two."""
    if address.type.pointee == LLVM_VECTOR:
        return x
    one, sixteen, half, nan = (LLVM_BITS([number] * LANES) for number in (1, 16, 0x7FFF, 0x7FC00000))
    bits = builder.bitcast(x, LLVM_BITS)
    bits = builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one))
    bits = builder.select(builder.fcmp_unordered("uno", x, x), nan, bits)
    return builder.trunc(builder.lshr(bits, sixteen), LLVM_HALVES)


def _define(function: Callable[..., Any], result: Any, kinds: tuple[type, ...], emit: Callable[..., Any]) -> None:
    """Give an operator a meaning for arguments of these kinds. A `result` of None is the first one's type."""

    def result_type(*given: Any) -> Any:
        return (result or given[0]) if len(given) == len(kinds) and all(map(isinstance, given, kinds)) else None

    typer = {2: lambda a, b: result_type(a, b), 3: lambda a, b, c: result_type(a, b, c)}[len(kinds)]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, *kinds)(emit)


def _arithmetic(instruction: str, *functions: Callable[..., Any]) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Products may fuse with sums. Nothing may be reordered: RWKV-4 and `exp` rely on where rounding happens.
        return getattr(builder, instruction)(*_vectors(context, builder, signature, values), flags=["contract"])

    for function in functions:
        for kinds in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            _define(function, vector, kinds, emit)


def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _widened(builder, builder.load(_address(builder, *values), align=2))


def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = _address(builder, *values[:2])
    builder.store(_rounded(builder, values[2], address), address, align=2)
    return context.get_dummy_value()


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul)
_arithmetic("fdiv", operator.truediv)
_define(operator.add, None, (FloatsType, types.Integer), lambda c, builder, s, v: builder.gep(v[0], [v[1]]))
_define(operator.getitem, vector, (FloatsType, types.Integer), _load)
_define(operator.setitem, types.none, (FloatsType, types.Integer, VectorType), _store)


@intrinsic
def spread(typing: Any, pointer: Floats, index: Any) -> Any:
    """One element in every lane."""
    return vector(floats, types.int64), lambda c, b, s, v: _broadcast(b, b.load(b.gep(v[0], [v[1]])))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", LLVM_BITS(list(range(LANES))), _broadcast(builder, builder.trunc(count, INT32)))


def _masked(action: str, address: Any) -> str:
    return f"llvm.masked.{action}.v{LANES}{'f32' if address.type.pointee == LLVM_VECTOR else 'i16'}.p0"


@intrinsic
def load_first(typing: Any, pointer: Floats, index: Any, count: Any) -> Any:
    """`pointer[index]`, of which only `count` lanes are read. The others are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, mask = _address(builder, *values[:2]), _first_lanes(builder, values[2])
        kind = address.type.pointee
        return _widened(builder, _call(builder, _masked("load", address), kind, address, INT32(2), mask, kind(None)))

    return vector(pointer, types.int64, types.int64), emit


@intrinsic
def store_first(typing: Any, pointer: Floats, index: Any, count: Any, x: Vector) -> Any:
    """`pointer[index] = x`, of which only `count` lanes are written."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, mask = _address(builder, *values[:2]), _first_lanes(builder, values[2])
        stored = _rounded(builder, values[3], address)
        _call(builder, _masked("store", address), ir.VoidType(), stored, address, INT32(2), mask)
        return context.get_dummy_value()

    return types.none(pointer, types.int64, types.int64, vector), emit


@intrinsic
def transpose(typing: Any, square: Floats) -> Any:
    """Exchange the rows and columns of LANES vectors that lie end to end."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half = LANES // 2
        quarter_row = ir.VectorType(ir.FloatType(), half)
        zips = [ir.VectorType(INT32, half)([first + i // 2 + i % 2 * half for i in range(half)]) for first in (0, 8)]

        def address(row: int, column: int) -> Any:
            return builder.bitcast(builder.gep(values[0], [INT32(row * LANES + column)]), quarter_row.as_pointer())

        def turned(row: int, column: int) -> list[Any]:  # A quarter of the square fits in the registers.
            rows = [builder.load(address(row + i, column), align=4) for i in range(half)]
            for _ in range(4):
                rows = [builder.shuffle_vector(rows[i // 2], rows[i // 2 + 8], zips[i % 2]) for i in range(half)]
            return rows

        for corners in [(0, 0)], [(half, half)], [(0, half), (half, 0)]:
            for (row, column), rows in [(corner, turned(*corner)) for corner in corners]:
                for i, x in enumerate(rows):
                    builder.store(x, address(column + i, row), align=4)
        return context.get_dummy_value()

    return types.none(floats), emit


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return vector(), lambda *_: LLVM_VECTOR([float(lane) for lane in range(LANES)])


@intrinsic
def is_set(typing: Any, pointer: Floats, index: Any) -> Any:
    """Whether one element is other than 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fcmp_ordered("!=", builder.load(builder.gep(values[0], [values[1]])), ir.FloatType()(0))

    return types.boolean(floats, types.int64), emit


@intrinsic
def zero(typing: Any) -> Any:
    return vector(), lambda *_: LLVM_VECTOR(None)


@intrinsic
def if_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a < b, else `otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, then, otherwise = _vectors(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return vector(a, b, then, otherwise), emit


@intrinsic
def sqrt(typing: Any, x: Vector) -> Any:
    return vector(vector), lambda c, builder, s, v: _call(builder, f"llvm.sqrt.v{LANES}f32", LLVM_VECTOR, *v)


@intrinsic
def total(typing: Any, x: Vector) -> Any:
    """The sum of the lanes, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, scalar = f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType()
        return _broadcast(builder, _call(builder, name, scalar, scalar(-0.0), *values, fastmath=["reassoc"]))

    return vector(vector), emit


@intrinsic
def swap_halves(typing: Any, x: Vector) -> Any:
    order = LLVM_BITS([(lane + LANES // 2) % LANES for lane in range(LANES)])
    return vector(vector), lambda c, builder, s, v: builder.shuffle_vector(v[0], v[0], order)


@intrinsic
def _as_exponent(typing: Any, x: Vector) -> Any:
    """The floats whose exponent fields are the lowest bits of x."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.shl(builder.bitcast(values[0], LLVM_BITS), LLVM_BITS([23] * LANES))
        return builder.bitcast(bits, LLVM_VECTOR)

    return vector(vector), emit


@intrinsic
def _prefetch_line(typing: Any, pointer: Floats) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(values[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))  # Read, keep, data.
        return context.get_dummy_value()

    return types.none(pointer), emit


@helper
def prefetch(pointers: tuple[Floats, ...], start: int, count: int) -> None:
    """Ask for these elements of each tensor ahead of their use. They need not exist."""
    for pointer in pointers:
        for i in range(start, start + count, 16):
            _prefetch_line(pointer + i)


ROUNDER = 1.5 * 2**23 + 127  # Adding this rounds a float32 to an integer, and leaves that + 127 in its lowest bits.
LOG2_E = 1 / math.log(2)
LN2_HIGH = 355 / 512  # So few bits that its product with an exponent is exact.
LN2_LOW = math.log(2) - LN2_HIGH


@helper
def exp(x: Vector) -> Vector:
    """Within 2 units of the last place. It is 0 below -87.7, stops growing at 88, and keeps a NaN."""
    x = if_less(x, -88.0, -88.0, if_less(88.0, x, 88.0, x))
    rounded = x * LOG2_E + ROUNDER
    n = rounded - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW  # exp(x) = 2ⁿ exp(r), with |r| < 0.35
    series = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * series)))) * _as_exponent(rounded)


@helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))
