"""Explicit SIMD vectors and raw pointers for Numba.

LLVM legalizes a vector of any length to the CPU's registers, so one source serves AVX-512, AVX2 and NEON. A vector's
length comes from `lanes`, a tuple whose length is part of its Numba type. No intrinsic checks bounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Callable[..., Any] = extending.intrinsic
int64: Any = np.int64
"""Casts a literal to a plain integer, so that a helper is not specialized for each literal value."""

F32, I32 = ir.FloatType(), ir.IntType(32)
_MIN_POWER_OF_TWO = -80.0
MIN_EXPONENT = _MIN_POWER_OF_TWO * float(np.log(2))
"""The argument at which `exp` is clamped."""
_CONTRACT_FLAGS = ("contract",)
_FINITE_FLAGS = ("nnan", "ninf", "nsz")


class Vector(types.Type):
    def __init__(self, length: int, element_type: Any = types.float32) -> None:
        self.length, self.element_type = length, element_type
        super().__init__(f"Vector{length}x{element_type}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.element_type).get_value_type(), vector.length)
        )


def _emit_shuffle(builder: Any, vector: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(indices)), list(indices)))


def _emit_broadcast(builder: Any, scalar: Any, length: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return _emit_shuffle(builder, single, [0] * length)


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(return_type, [a.type for a in args]), name
    )
    return builder.call(function, args, fastmath=flags)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right, flags=_FINITE_FLAGS), left, right)


def _prevent_unrolling(builder: Any) -> None:
    """Prevent LLVM from unrolling the enclosing loop.

    The kernels' loops are short, so unrolling only adds branches and code size.
    """
    marker = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.sideeffect")
    builder.call(marker, [], attrs=("convergent",))


def _emit_address(builder: Any, pointer: Any, offset: Any, llvm_type: Any) -> Any:
    _prevent_unrolling(builder)
    return builder.bitcast(builder.gep(pointer, [offset]), llvm_type.as_pointer())


def _define_binary_operator(function: Any, emit: Callable[..., Any], element_type: Any = None) -> None:
    """Overload `function` for (vector, vector) and (scalar, vector).

    `element_type` overrides the result's element type.
    """

    def infer_type(left: Any, right: Any) -> Any:
        is_compatible = isinstance(right, Vector) and types.unliteral(left) in (right, right.element_type)
        return Vector(right.length, element_type or right.element_type) if is_compatible else None

    type_callable(function)(lambda context: infer_type)

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, types.Number, Vector)
    def lower_operator(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        return emit(
            builder, left if left.type == right.type else _emit_broadcast(builder, left, right.type.count), right
        )


def _create_arithmetic_emitter(name: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        is_float = left.type.element == F32
        return (
            getattr(builder, f"f{name}")(left, right, flags=_CONTRACT_FLAGS)
            if is_float
            else getattr(builder, name)(left, right)
        )

    return emit


def _create_comparison_emitter(predicate: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return (builder.fcmp_ordered if left.type.element == F32 else builder.icmp_signed)(predicate, left, right)

    return emit


def multiply_unfused(left: Any, right: Any) -> Any:
    """Multiply without contraction into a fused multiply-add, so the product is rounded first."""
    return left * right


for _function in (operator.add, operator.sub, operator.mul):
    _define_binary_operator(_function, _create_arithmetic_emitter(_function.__name__))
for _function, _predicate in ((operator.lt, "<"), (operator.le, "<="), (operator.eq, "=="), (operator.gt, ">")):
    _define_binary_operator(_function, _create_comparison_emitter(_predicate), types.boolean)
_define_binary_operator(operator.truediv, lambda builder, left, right: builder.fdiv(left, right))
_define_binary_operator(multiply_unfused, lambda builder, left, right: builder.fmul(left, right))


def _create_pointer_intrinsic(element_type: Any) -> Any:
    @intrinsic
    def create_pointer(_: Any, address: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.gep(builder.inttoptr(args[0], context.get_value_type(signature.return_type)), [args[1]])

        return types.CPointer(element_type)(types.int64, types.int64), emit

    return create_pointer


float_pointer, uint16_pointer, int_pointer, int64_pointer = map(
    _create_pointer_intrinsic, (types.float32, types.uint16, types.int32, types.int64)
)


@intrinsic
def get_pointer(_: Any, array: Any) -> Any:
    """Return a pointer to an array's first element. Pointer indexing has no negative-index check."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def get_address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], ir.IntType(64))


@intrinsic
def offset_pointer(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


def _create_prefetch_intrinsic(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _emit_address(builder, args[0], args[1], ir.IntType(8))
            _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))

        return types.void(pointer, types.int64), emit

    return prefetch


prefetch, prefetch_to_l2 = _create_prefetch_intrinsic(3), _create_prefetch_intrinsic(2)


@intrinsic
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Any:
    vector = Vector(lanes.count, pointer.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(builder, args[0], args[1], context.get_value_type(vector)), align=1)

    return vector(pointer, types.int64, lanes), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _emit_address(builder, args[0], args[1], args[2].type), align=1)

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def full(_: Any, value: Any, lanes: Any) -> Any:
    element_type = types.unliteral(value)
    return Vector(lanes.count, element_type)(element_type, lanes), lambda _, builder, __, args: _emit_broadcast(
        builder, args[0], lanes.count
    )


@intrinsic
def extract_first(_: Any, vector: Any) -> Any:
    return vector.element_type(vector), lambda context, builder, signature, args: builder.extract_element(
        args[0], I32(0)
    )


@intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    return Vector(lanes.count)(lanes), lambda *_: ir.Constant(ir.VectorType(F32, lanes.count), None)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda context, builder, signature, args: _emit_maximum(builder, *args)


@intrinsic
def scalar_maximum(_: Any, left: Any, right: Any) -> Any:
    """The maximum of two floats that are not NaN. Unlike a conditional, it never compiles to a slow masked store."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_call(builder, "llvm.maxnum.f32", F32, *args, flags=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


def _list_reduction_operands(lane_count: int, group: int) -> list[list[int]]:
    """Return the lane indices of each operand of one stage that reduces groups of `group` lanes.

    The groups are reordered so that each shuffle either moves whole 128-bit halves or stays within them.
    """
    if group > 8 and group % 8 == 0:
        firsts = [first + lane for first in range(0, lane_count, group) for lane in range(8)]
        return [[first + offset for first in firsts] for offset in range(0, group, 8)]
    if group == 8 and lane_count % 16 == 0:
        half = 32 if lane_count % 64 == 0 else 16 if lane_count % 32 == 0 else 8
        starts = [start for start in range(0, lane_count, 8) if start % (2 * half) < half]
        firsts = [start + side + lane for start in starts for side in (0, half) for lane in range(4)]
        return [firsts, [first + 4 for first in firsts]]
    if group in (2, 4) and lane_count % 16 == 0:
        firsts = [start + lane for start in range(0, lane_count, 16) for lane in (0, 2, 8, 10, 4, 6, 12, 14)]
        return [firsts, [first + 1 for first in firsts]]
    radix = 2 if group % 2 == 0 else group
    return [list(range(phase, lane_count, radix)) for phase in range(radix)]


def _create_group_reduction(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Any, lanes: Any) -> Any:
        """Reduce each group of `len(lanes)` lanes to one value."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, group_count = args[0], vector.length // lanes.count
            lane_groups = [lane // lanes.count for lane in range(vector.length)]
            while len(lane_groups) > group_count:
                operands = _list_reduction_operands(len(lane_groups), len(lane_groups) // group_count)
                value, *others = (_emit_shuffle(builder, value, indices) for indices in operands)
                for other in others:
                    value = combine(builder, value, other)
                lane_groups = [lane_groups[lane] for lane in operands[0]]
            return _emit_shuffle(builder, value, [lane_groups.index(group) for group in range(group_count)])

        return Vector(vector.length // lanes.count)(vector, lanes), emit

    return reduce


group_max = _create_group_reduction(_emit_maximum)
group_sum = _create_group_reduction(lambda builder, left, right: builder.fadd(left, right))


@intrinsic
def repeat(_: Any, vector: Any, lanes: Any) -> Any:
    """Repeat each lane `len(lanes)` times."""
    indices = [lane // lanes.count for lane in range(vector.length * lanes.count)]
    return Vector(len(indices))(vector, lanes), lambda context, builder, _, args: _emit_shuffle(
        builder, args[0], indices
    )


@intrinsic
def tile(_: Any, vector: Any, lanes: Any) -> Any:
    """Repeat the whole vector until it has `len(lanes)` lanes."""
    indices = [lane % vector.length for lane in range(lanes.count)]
    return Vector(len(indices))(vector, lanes), lambda context, builder, _, args: _emit_shuffle(
        builder, args[0], indices
    )


@intrinsic
def where(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true(condition, if_true, if_false), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def to_bit_mask(_: Any, condition: Any) -> Any:
    """Return an integer whose bit i is lane i of `condition`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(condition.length)), ir.IntType(64))

    return types.int64(condition), emit


@intrinsic
def count_set_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def to_int64(_: Any, vector: Any) -> Any:
    """Convert floats that hold 32-bit integer values to int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = builder.fptosi(args[0], ir.VectorType(I32, vector.length))
        return builder.sext(narrow, context.get_value_type(signature.return_type))

    return Vector(vector.length, types.int64)(vector), emit


def _create_elementwise_intrinsic(name: str) -> Any:
    @intrinsic
    def apply(_: Any, vector: Any) -> Any:
        function = f"llvm.{name}.v{vector.length}f32"
        return vector(vector), lambda context, builder, signature, args: _emit_call(
            builder, function, args[0].type, *args
        )

    return apply


absolute, rint, sqrt = map(_create_elementwise_intrinsic, ("fabs", "rint", "sqrt"))


def _create_constant(value: float, llvm_type: Any) -> Any:
    return ir.Constant(llvm_type, [value] * llvm_type.count)


def _emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _emit_call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def _emit_polynomial(builder: Any, vector: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate a polynomial by Horner's rule. The highest-order coefficient comes first."""
    result, *others = (_create_constant(coefficient, vector.type) for coefficient in coefficients)
    for coefficient in others:
        result = _emit_multiply_add(builder, result, vector, coefficient)
    return result


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Compute exp of non-positive lanes, with a relative error of 2e-7.

    Results are clamped at 2**-80 to avoid denormals.
    """
    float_type, int_type = ir.VectorType(F32, vector.length), ir.VectorType(I32, vector.length)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        clamped = _emit_maximum(builder, args[0], _create_constant(MIN_EXPONENT, float_type))
        log2_e, magic = _create_constant(1.4426950409, float_type), _create_constant(12582912.0, float_type)
        # Adding 1.5 * 2**23 rounds to the nearest integer and leaves it in the low mantissa bits.
        rounded = _emit_multiply_add(builder, clamped, log2_e, magic)
        fraction = _emit_multiply_add(builder, clamped, log2_e, builder.fsub(magic, rounded))
        coefficients = (0.0013266970, 0.0096754597, 0.0555074262, 0.2402212175, 0.6931469492, 1.0000000710)
        result = _emit_polynomial(builder, fraction, coefficients)
        exponent = builder.shl(builder.bitcast(rounded, int_type), _create_constant(23, int_type))
        return builder.bitcast(builder.add(builder.bitcast(result, int_type), exponent), float_type)

    return vector(vector), emit


@intrinsic
def log(_: Any, vector: Any) -> Any:
    """Compute the natural logarithm of positive, normal lanes, to within about 2 ulp."""
    float_type, int_type = ir.VectorType(F32, vector.length), ir.VectorType(I32, vector.length)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Reduce the mantissa to [sqrt(1/2), sqrt(2)), where the artanh series converges quickly.
        bits, mantissa_bits = builder.bitcast(args[0], int_type), _create_constant(23, int_type)
        power = builder.ashr(builder.sub(bits, _create_constant(0x3F3504F3, int_type)), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(power, mantissa_bits)), float_type)
        one = _create_constant(1.0, float_type)
        ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
        series = builder.fmul(ratio, _emit_polynomial(builder, builder.fmul(ratio, ratio), (2 / 7, 2 / 5, 2 / 3, 2.0)))
        exponent_term = builder.fmul(
            builder.sitofp(power, float_type), _create_constant(0.6931471806, float_type), flags=_CONTRACT_FLAGS
        )
        return builder.fadd(exponent_term, series, flags=_CONTRACT_FLAGS)

    return vector(vector), emit
