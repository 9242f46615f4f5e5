"""Replaces torch operators that export badly with forms that export well."""

import re
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from rope_export.backbones.spellings.complex_numbers import involves_complex, with_real_parts
from rope_export.backbones.spellings.resizing import has_dynamic_factor, resized
from rope_export.backbones.spellings.sizes import ReportMend

CASTS = {"double": torch.float64, "bfloat16": torch.bfloat16}
NAMES = {torch.float64: "float64", torch.bfloat16: "bf16"}
REPEATS = ("repeat", "tile")
# torch brings the operands of these to one type, and the exporter does not.
PROMOTING = ("einsum", "outer", "ger", "kron", "stack", "hstack", "vstack", "dstack", "column_stack")
ROUNDING = ("floor", "ceil", "round", "trunc", "__floordiv__", "floor_divide", "remainder", "__mod__")
# Up to this many copies along an axis are concatenated. More are made by expanding.
MAX_CONCATENATED = 4


def writes_in_place(name: str) -> bool:
    return bool(re.fullmatch(r"__setitem__|__i(add|sub|mul|truediv|and|or)__|.*[^_]_", name))


class InFp32(TorchFunctionMode):
    """Computes in fp32 whatever would be computed in one of `dtypes`."""

    def __init__(self, dtypes: Collection[torch.dtype], report: ReportMend) -> None:
        super().__init__()
        self._dtypes = dtypes
        self.report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name != "__get__" and any(map(self._is_unwanted, [CASTS.get(name), *tree_leaves((args, kwargs))])):
            if name in CASTS:
                func = Tensor.float
            # The tensor that is written to stays as it is, since a write into a copy would be lost.
            kept = 1 if writes_in_place(name) else 0
            converted, kwargs = tree_map(self._in_fp32, (tuple(args[kept:]), kwargs))
            args = (*args[:kept], *converted)
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call, once its arguments are in fp32. A subclass may make another one instead."""
        return func(*args, **kwargs)

    def _is_unwanted(self, value: object) -> bool:
        """Tell whether a value is one of `dtypes` or a tensor of one, and report it if so."""
        dtype = value
        if isinstance(value, Tensor):
            dtype = value.dtype
        elif value is float:
            dtype = torch.float64

        if not isinstance(dtype, torch.dtype) or dtype not in self._dtypes:
            return False
        self.report(f"{NAMES[dtype]} became fp32")
        return True

    def _in_fp32(self, value: object) -> object:
        if not self._is_unwanted(value):
            return value
        return value.float() if isinstance(value, Tensor) else torch.float32


class ExportableOperators(InFp32):
    """Also replaces complex arithmetic, and the operators that ONNX lacks or that export badly."""

    def __init__(self, dtypes: Collection[torch.dtype], report: ReportMend) -> None:
        super().__init__(dtypes, report)
        # What follows from a mended linspace, whose last bits are not always torch's.
        self._inexact = WeakTensorKeyDictionary()

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._replaced(func, args, kwargs)
        if self._inexact:
            self._follow_inexact(getattr(func, "__name__", ""), tree_leaves((args, kwargs)), result)
        return result

    def _follow_inexact(self, name: str, operands: list[Any], result: Any) -> None:
        """Refuse to make whole numbers of inexact values, since a last bit would then choose another."""
        if not any(isinstance(operand, Tensor) and operand in self._inexact for operand in operands):
            return
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if name in ROUNDING or not (tensor.is_floating_point() or tensor.is_complex()):
                raise NotImplementedError("Whole numbers from a linspace of dynamic length cannot be exact.")
            if name not in ("sin", "cos"):
                self._inexact[tensor] = True

    def _replaced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if involves_complex(name, tree_leaves((args, kwargs))):
            self.report("complex numbers became pairs of real ones")
            if name in REPEATS:
                return self._repeat_complex(func, args, kwargs)
            return with_real_parts(func, args, kwargs)

        if name.startswith("RotaryEmbedding"):
            self.report(
                "torch.onnx.ops.rotary_embedding was written out, to be fused again where the target has it"
            )
            written_out = torch.onnx.ops.aten_decompositions()[torch.ops.onnx.RotaryEmbedding.opset23]
            return written_out(*args, **kwargs)

        if name in REPEATS:
            counts = _repeat_counts([*args[1:], *kwargs.values()])
            return _repeated(args[0], counts)
        if name in PROMOTING:
            args, kwargs = _promoted((args, kwargs))
        if name == "squeeze":
            return _squeezed(func, args, kwargs)
        if name == "interpolate" and has_dynamic_factor(kwargs.get("scale_factor")):
            result = resized(func, *args, **kwargs)
            if result is not None:
                self.report("interpolate() keeps its scale_factor dynamic")
                return result
        if name == "linspace" and isinstance(kwargs.get("steps", args[-1] if args else 0), torch.SymInt):
            values = _evenly_spaced(*args, **kwargs)
            if values.is_floating_point():
                self.report("linspace() keeps its length dynamic")
                self._inexact[values] = True
                return values
        if name == "cummax":
            return _running_maximum(*args, **kwargs)
        if name == "searchsorted" and "sorter" not in kwargs and isinstance(args[-1], Tensor) and args[1:]:
            return _places_among(*args, **kwargs)
        if name == "repeat_interleave":
            return _interleaved(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _repeat_complex(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Repeat each part through `call`. The mode is off while it handles a call, and would miss them."""

        # `with_real_parts` goes by the name of this function.
        def repeat(*part_args: Any, **part_kwargs: Any) -> Any:
            return self.call(func, part_args, part_kwargs)

        return with_real_parts(repeat, args, kwargs)


def _promoted(arguments: Any) -> Any:
    """Return the arguments with every tensor among them in the type that holds them all."""
    dtypes = {leaf.dtype for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)}
    if len(dtypes) < 2:
        return arguments
    dtype = reduce(torch.promote_types, dtypes)
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype), arguments)


def _squeezed(squeeze: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Compute `squeeze` without those axes that are longer than 1. torch ignores them, and ONNX refuses."""
    x, *axes = tree_leaves((args, kwargs.get("input", ()), kwargs.get("dim", ()), kwargs.get("axis", ())))
    if not axes:
        return squeeze(*args, **kwargs)
    # A dynamic axis counts as short only if the trace would remove it.
    short = [axis for axis in axes if squeeze(x, axis).dim() < x.dim()]
    return squeeze(x, short) if short else x


def _repeat_counts(arguments: list[Any]) -> list[Any]:
    """Return the counts of `repeat` or `tile` as a flat list, whether they came singly or in a sequence."""
    counts: list[Any] = []
    for leaf in tree_leaves(arguments, lambda value: not isinstance(value, list | tuple)):
        if isinstance(leaf, torch.Size):
            counts.extend(leaf)
        else:
            counts.append(leaf)
    return counts


def _repeated(x: Tensor, counts: Sequence[Any]) -> Tensor:
    """Compute `x.tile(counts)` without ONNX's Tile."""
    x = x[(None,) * (len(counts) - x.dim())]
    for axis, count in enumerate(counts, x.dim() - len(counts)):
        if not isinstance(count, int) or count == 0 or count > MAX_CONCATENATED:
            x = _expanded(x, axis, count).flatten(axis, axis + 1)
        elif count > 1:
            x = torch.cat([x] * count, axis)
    return x.clone()


def _interleaved(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute `repeat_interleave` by expanding, if every element has the same count."""
    arguments = dict(zip(("repeats", "dim"), args, strict=False)) | kwargs
    if not isinstance(arguments.get("repeats"), int | torch.SymInt):
        return func(x, *args, **kwargs)

    if arguments.get("dim") is None:
        x = x.flatten()
        axis = 0
    else:
        axis = arguments["dim"] % x.dim()
    return _expanded(x, axis + 1, arguments["repeats"]).flatten(axis, axis + 1).clone()


def _evenly_spaced(start: Any, end: Any, steps: int, *, dtype: Any = None, **placement: Any) -> Tensor:
    """Compute `linspace`, which would fix its number of steps.

    Like torch, this counts each half from its own end, so that both ends are exact.
    """
    places = torch.arange(steps, dtype=torch.float32, device=placement.get("device"))
    last = places[-1:]
    step = torch.ones_like(last) * (end - start) / last.clamp(min=1)
    is_in_first_half = 2 * places < last.clamp(min=1)
    values = torch.where(is_in_first_half, start + step * places, end - step * (last - places))
    return values.to(dtype or torch.float32)


def _running_maximum(x: Tensor, dim: int) -> Any:
    """Compute `cummax`, which ONNX lacks. Like attention, it takes memory for the square of the length."""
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
    """Compute `searchsorted` by counting the entries of `ascending` that come before each value of `x`."""
    if ascending.dim() > 1:
        ascending = ascending[..., None, :]
    below = ascending <= x[..., None] if right or side == "right" else ascending < x[..., None]
    return below.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _expanded(x: Tensor, axis: int, count: Any) -> Tensor:
    """Insert an axis at `axis`, with `count` copies along it."""
    return x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:])
