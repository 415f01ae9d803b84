"""Sixteen floats as one value, for numba kernels. LLVM maps it to the CPU's vector registers.

Indices are into a contiguous array of one dimension, and are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _Vector("float32x16")


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of the vector at `array[index]`, which are the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.bitcast(builder.gep(array.data, [args[1]]), _FLOATS.as_pointer())


@intrinsic
def zeros(_: Any) -> Any:
    return _VECTOR(), lambda *_: _FLOATS(None)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start a read into the L2 cache. An index beyond the array does no harm."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_l2, as_data = _INT(0), _INT(2), _INT(1)
        builder.call(function, [address, for_reading, into_l2, as_data])

    return types.void(array, types.intp), emit


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, factor, vector = args
        first = builder.insert_element(_FLOATS(None), factor, _INT(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))
        product = builder.fmul(factors, vector, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return _VECTOR(_VECTOR, types.float32, _VECTOR), emit
