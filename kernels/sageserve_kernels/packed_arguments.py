"""Passing many arrays to a kernel at the cost of one. Numba takes a microsecond to convert each, on each call."""

from typing import Any

from numba import types
from numba.experimental import structref

from sageserve_kernels.jit import kernel


@structref.register
class _PackedArgumentsType(types.StructRef):  # type: ignore[misc]
    pass


class PackedArguments(structref.StructRefProxy):  # type: ignore[misc]
    """A tuple that has been converted already. Only a kernel can read `values`."""

    values: Any


structref.define_proxy(PackedArguments, _PackedArgumentsType, ["values"])


@kernel
def pack_arguments(values: tuple[Any, ...]) -> PackedArguments:
    return PackedArguments(values)
