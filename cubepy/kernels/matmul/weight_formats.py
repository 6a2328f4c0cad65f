"""Weight formats: the fields of a few bits that a weight is stored as, and the function that makes it from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from cubepy.dsl.annotations import DType
from cubepy.dsl.function import Function, func
from cubepy.dsl.types import BF16, F16, F32, ScalarType, find_dtype
from cubepy.errors import ArgumentError

ROW = 0  # as a field's `shared_by`
BLOCK = 32  # weights that a unit of a GEMV takes at a time
HALF_BLOCK = BLOCK // 2


@dataclass(frozen=True)
class WeightField:
    """A number for every `shared_by` neighbours in a row, or for the whole row if that is 0.

    `kind` is a float dtype, or the bits of an integer: 1, 2, 4 or 8. An integer is read less its `zero`.
    """

    kind: int | DType
    shared_by: int = 1
    is_signed: bool = False
    zero: int = 0
    bits: int = field(init=False, repr=False)
    is_float: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        kind = self.kind if type(self.kind) is int else find_dtype(self.kind)
        if kind not in (1, 2, 4, 8, F16, BF16, F32):
            raise ArgumentError(f"a field has 1, 2, 4 or 8 bits, or is f16, bf16 or f32, not {self.kind!r}")
        bits, is_float = (kind.bits, True) if isinstance(kind, ScalarType) else (kind, False)
        vars(self).update(kind=kind, bits=bits, is_float=is_float)
        if type(self.shared_by) is not int or self.shared_by < 0:
            raise ArgumentError(f"shared_by is a count of weights, or 0 for a whole row, not {self.shared_by!r}")
        if type(self.zero) is not int or abs(self.zero) > (0 if self.is_float else 256):
            raise ArgumentError(f"only an integer field has a zero, an int from -256 to 256, and not {self.zero!r}")


@dataclass(frozen=True)
class WeightFormat:
    """How a weight is stored. `unpack` is a `@cb.func` that gives it from an f32 for each field.

    Every matmul, convolution and look-up can read one.
    """

    name: str
    fields: tuple[WeightField, ...]
    unpack: Any
    _is_affine: ClassVar[bool] = False

    def __post_init__(self) -> None:
        fields = tuple(self.fields) if isinstance(self.fields, list | tuple) else ()
        if not fields or not all(isinstance(each, WeightField) for each in fields):
            raise ArgumentError(f"a format's fields are a tuple of nn.WeightField, not {self.fields!r}")
        vars(self).update(fields=fields)
        if not isinstance(self.unpack, Function):
            raise ArgumentError(f"a format is unpacked by a function decorated with @cb.func, not by {self.unpack!r}")
        try:
            self.unpack._signature.bind(*fields)
        except TypeError as error:
            raise ArgumentError(
                f"`{self.unpack._name}` must take the {len(fields)} fields of {self.name}: {error}"
            ) from None


class AffineFormat(WeightFormat):
    """Its `unpack` is `slope * code + offset` for any number as the code, which makes a product of one row quicker.

    The first fields hold the code, from its lowest bits up. Nothing can check this, so it is not for users' formats.
    """

    _is_affine = True


@func
def numbers_for(weights: int, of: WeightField) -> int:
    return 1 if of.shared_by == ROW else -(-weights // of.shared_by)


@func
def code_fields(form: WeightFormat) -> Any:
    return tuple(each for each in form.fields if each.shared_by == 1 and not each.is_float)


@func
def affine_run(form: WeightFormat) -> int:
    """The weights that share a slope and an offset: a block or half of one, or else 0."""
    count = len(code_fields(form))
    others = form.fields[count:]
    if not (form._is_affine and count and all(each.shared_by % HALF_BLOCK == 0 for each in others)):
        return 0
    return BLOCK if all(each.shared_by % BLOCK == 0 for each in others) else HALF_BLOCK


def has_runs_of(form: WeightFormat, run: int) -> bool:
    """Whether so many aligned neighbours hold a whole number of each field's blocks, or lie within one."""
    return all(each.shared_by % run == 0 or run % each.shared_by == 0 for each in form.fields)


@func
def scaled(code: Any, scale: Any) -> Any:
    return code * scale


@func
def _from_zero_point(code: Any, scale: Any, zero_point: Any) -> Any:
    return (code - zero_point) * scale


def symmetric(bits: int, block: int) -> WeightFormat:
    return AffineFormat(f"int{bits}", (WeightField(bits, is_signed=True), WeightField(F32, block)), scaled)


def offset(bits: int, block: int) -> WeightFormat:
    """The middle code stands for zero."""
    return AffineFormat("MatMulNBits", (WeightField(bits, zero=1 << bits - 1), WeightField(F32, block)), scaled)


def affine(bits: int, block: int, has_packed_zero_points: bool) -> WeightFormat:
    zero_points = WeightField(bits if has_packed_zero_points else F32, block)
    fields = WeightField(bits), WeightField(F32, block), zero_points
    return AffineFormat("MatMulNBits", fields, _from_zero_point)
