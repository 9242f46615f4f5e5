"""Torch operators that export badly, in a form that exports well."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rope_export.backbones.spellings.complex_numbers import involves_complex, with_real_parts

CASTS = {"double": torch.float64, "bfloat16": torch.bfloat16}
NAMES = {torch.float64: "float64", torch.bfloat16: "bf16"}


def writes_in_place(name: str) -> bool:
    return bool(re.fullmatch(r"__setitem__|__i(add|sub|mul|truediv|and|or)__|.*[^_]_", name))


class InFp32(TorchFunctionMode):
    """Whatever would be computed in one of `dtypes` is computed in fp32."""

    def __init__(self, dtypes: Collection[torch.dtype], told: Callable[[str], None]) -> None:
        super().__init__()
        self._dtypes = dtypes
        self.told = told

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        # A write into a copy would be lost.
        writes = writes_in_place(name)
        if name != "__get__" and any(map(self._is_other, [CASTS.get(name), *tree_leaves((args, kwargs))])):
            func = Tensor.float if name in CASTS else func
            rest, kwargs = tree_map(self._in_fp32, (tuple(args[writes:]), kwargs))
            args = (*args[:writes], *rest)
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _is_other(self, value: object) -> bool:
        dtype = value.dtype if isinstance(value, Tensor) else torch.float64 if value is float else value
        if found := isinstance(dtype, torch.dtype) and dtype in self._dtypes:
            self.told(f"{NAMES[dtype]} became fp32")
        return found

    def _in_fp32(self, value: object) -> object:
        if not self._is_other(value):
            return value
        return value.float() if isinstance(value, Tensor) else torch.float32


class ExportableOperators(InFp32):
    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if involves_complex(name, tree_leaves((args, kwargs))):
            self.told("complex numbers became pairs of real ones")
            # The mode is off while it handles a call, and the parts may need it.
            return (
                with_real_parts(func, args, kwargs)
                if name not in ("repeat", "tile")
                else self._pairwise(func, args, kwargs)
            )
        if name.startswith("RotaryEmbedding"):
            self.told(
                "torch.onnx.ops.rotary_embedding was written out, to be fused again where the target has it"
            )
            return torch.onnx.ops.aten_decompositions()[torch.ops.onnx.RotaryEmbedding.opset23](
                *args, **kwargs
            )
        if name in ("repeat", "tile"):
            counts = tree_leaves(
                [*args[1:], *kwargs.values()], lambda each: not isinstance(each, list | tuple)
            )
            return _repeated(
                args[0], [n for size in counts for n in (size if isinstance(size, torch.Size) else [size])]
            )
        if name == "cummax":
            return _running_maximum(*args, **kwargs)
        if name == "searchsorted" and "sorter" not in kwargs and isinstance(args[-1], Tensor) and args[1:]:
            return _places_among(*args, **kwargs)
        if name == "repeat_interleave":
            return _interleaved(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _pairwise(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def repeat(*own: Any, **named: Any) -> Any:
            return self.call(func, own, named)

        return with_real_parts(repeat, args, kwargs)


def _repeated(x: Tensor, counts: Sequence[Any]) -> Tensor:
    """Without Tile."""
    x = x[(None,) * (len(counts) - x.dim())]
    for axis, count in enumerate(counts, x.dim() - len(counts)):
        if not isinstance(count, int) or count == 0 or count > 4:
            x = _expanded(x, axis, count).flatten(axis, axis + 1)
        elif count > 1:
            x = torch.cat([x] * count, axis)
    return x.clone()


def _interleaved(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(("repeats", "dim"), args, strict=False)) | kwargs
    if not isinstance(given.get("repeats"), int | torch.SymInt):
        return func(x, *args, **kwargs)
    x, axis = (x.flatten(), 0) if given.get("dim") is None else (x, given["dim"] % x.dim())
    return _expanded(x, axis + 1, given["repeats"]).flatten(axis, axis + 1).clone()


def _running_maximum(x: Tensor, dim: int) -> Any:
    """ONNX has none. It takes a square of memory, as attention does."""
    places = torch.arange(x.shape[dim], device=x.device)
    x = x.movedim(dim, -1)[..., None]
    so_far = places <= places[:, None]
    candidates = torch.where(so_far, x.mT, x)
    values = candidates.amax(-1, keepdim=True)
    indices = torch.where(so_far & (candidates == values), places, 0).amax(-1)
    return torch.return_types.cummax((values[..., 0].movedim(-1, dim), indices.movedim(-1, dim)))


def _places_among(
    ascending: Tensor, x: Tensor, *, right: bool = False, side: str = "", out_int32: bool = False
) -> Tensor:
    ascending = ascending[..., None, :] if ascending.dim() > 1 else ascending
    below = ascending <= x[..., None] if right or side == "right" else ascending < x[..., None]
    return below.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _expanded(x: Tensor, axis: int, count: Any) -> Tensor:
    return x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:])
