"""Turning tensors into addresses, and torch's operators into Ferrule's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

# An element's type, the operator, and the bits of its scalar.
Arithmetic: TypeAlias = tuple[str, str, int]
# Kind, input address, output address, count, root or peer, and arithmetic.
Call: TypeAlias = tuple[str, int, int, int, int, Arithmetic]

# For calls that only move data, whose counts are then in bytes.
BYTES: Arithmetic = ("uint8", "sum", 0)

_TYPES = {
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int32: "int32",
    torch.uint32: "uint32",
    torch.int64: "int64",
    torch.uint64: "uint64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
    torch.float8_e4m3fn: "float8e4m3",
    torch.float8_e5m2: "float8e5m2",
}
_OPERATORS = {"SUM": "sum", "PRODUCT": "prod", "MAX": "max", "MIN": "min", "AVG": "avg"}
_ON_BOOL = {"SUM": "max", "MAX": "max", "BOR": "max", "PRODUCT": "min", "MIN": "min", "BAND": "min"}


def _table() -> dict[tuple[torch.dtype, int], Arithmetic]:
    table = {}
    for dtypes, operators in (_TYPES, _OPERATORS), ({torch.bool: "uint8"}, _ON_BOOL):
        for dtype, type_name in dtypes.items():
            for op, operator in operators.items():
                table[dtype, int(getattr(ReduceOp, op))] = (type_name, operator, 0)
    return table


_ARITHMETIC = _table()


def reduction(tensor: Tensor, opts: Any) -> tuple[int, Arithmetic]:
    """The count and arithmetic with which to reduce the likes of `tensor`."""
    op = ReduceOp(ReduceOp.SUM) if opts is None else opts.reduceOp
    kind, dtype = op.op, tensor.dtype
    if known := _ARITHMETIC.get((dtype, int(kind))):
        return tensor.numel(), known
    real = dtype.to_real()
    if dtype.is_complex and kind.name in ("SUM", "AVG"):
        return 2 * tensor.numel(), _ARITHMETIC[real, int(kind)]
    if kind.name == "PREMUL_SUM" and real.is_floating_point and real in _TYPES:
        factor = torch.as_tensor(op.__getstate__()[1], dtype=real).reshape(1)
        bits = int.from_bytes(bytes(factor.view(torch.uint8).tolist()), "little")
        return tensor.numel() * (2 if dtype.is_complex else 1), (_TYPES[real], "premulsum", bits)
    raise TypeError(f"the ferrule back end cannot reduce {dtype} with ReduceOp.{kind.name}")


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, in order. Raises for a tensor that cannot be served."""
    if not tensor.is_cpu:
        raise ValueError(
            f"the ferrule back end takes CPU tensors, and this one is on {tensor.device}."
            " For GPU tensors use the nccl back end, under `ferrule run`."
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("the ferrule back end takes no sparse, nested or quantized tensors")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def expect(what: str, tensor: Tensor, model: Tensor, times: int = 1) -> None:
    """Raises unless `tensor` has the type of `model`, and `times` as many elements."""
    if tensor.dtype != model.dtype:
        raise TypeError(f"{what} must be {model.dtype}, not {tensor.dtype}")
    if tensor.numel() != model.numel() * times:
        raise ValueError(f"{what} must have {model.numel() * times} elements, not {tensor.numel()}")


class Plan:
    """One operation: its calls, the memory that they use, and what is left to do after them."""

    __slots__ = ("calls", "check", "copies", "held")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.held: list[object] = []
        # Each tensor that the calls could not write to, and the stand-in that they write to.
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.check: Callable[[], None] | None = None

    def read(self, tensor: Tensor) -> int:
        """An address at which to read the tensor."""
        if not _is_plain(tensor):
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self.held.append(tensor)
        return int(tensor.data_ptr())

    def update(self, tensor: Tensor) -> int:
        """An address at which to read the tensor and then write it."""
        address = self.read(tensor)
        if self.held[-1] is not tensor:
            self.copies.append((tensor, self.held[-1]))
        return address

    def write(self, tensor: Tensor) -> int:
        """An address at which to write the tensor."""
        return self.read(tensor) if _is_plain(tensor) else self.write_joined([tensor])

    def read_joined(self, tensors: Sequence[Tensor]) -> int:
        """An address at which to read the tensors, which are alike, one after another."""
        parts = self._stand_ins(tensors)
        for part, tensor in zip(parts, tensors, strict=True):
            part.copy_(tensor.detach())
        return int(parts[0].data_ptr())

    def write_joined(self, tensors: Sequence[Tensor]) -> int:
        """An address at which to write the tensors, which are alike, one after another."""
        parts = self._stand_ins(tensors)
        self.copies += zip(tensors, parts, strict=True)
        return int(parts[0].data_ptr())

    def _stand_ins(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for tensor in tensors:
            _is_plain(tensor)
        first = tensors[0]
        rows = torch.empty(len(tensors), first.numel(), dtype=first.dtype, device="cpu")
        self.held.append(rows)
        return [row.view(tensor.shape) for row, tensor in zip(rows, tensors, strict=True)]

    def finish(self) -> None:
        """Completes the operation, once its calls have ended well."""
        if self.check:
            self.check()
        if self.copies:
            # Whatever thread this is, and whether the tensors need gradients or are for inference.
            with torch.inference_mode():
                for tensor, stand_in in self.copies:
                    tensor.copy_(stand_in)
