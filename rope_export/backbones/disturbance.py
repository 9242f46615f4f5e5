"""Runs an eager model with noise of the size of its rounding, or with its RoPE broken."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rope_export.backbones.eager import Backbone
from rope_export.backbones.patching import rope_modules
from rope_export.core.dtypes import FP32
from rope_export.core.float64 import ANGLE_NOISE
from rope_export.graphs.tables import PositionTables

# The position of the angle among the arguments.
ANGLE_ARGUMENT = {"sin": 0, "cos": 0, "polar": 1}
PRODUCTS = ("linear", "matmul", "__matmul__", "bmm", "conv2d", "conv3d", "scaled_dot_product_attention")


class _Angles(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change, self.active, self.changed = change, True, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        index = ANGLE_ARGUMENT.get(getattr(func, "__name__", ""))
        if self.active and index is not None and index < len(args) and args[index].is_floating_point():
            args, self.changed = (*args[:index], self.change(args[index]), *args[index + 1 :]), True
        return func(*args, **kwargs or {})


class _RoundingNoise(_Angles):
    """Every product gets the error of one rounding to `unit` and of its sum in fp32; every angle, fp32's."""

    def __init__(self, unit: float) -> None:
        self.unit, self.random = unit, torch.Generator().manual_seed(0)
        super().__init__(lambda angles: angles * (1 + ANGLE_NOISE * self.normal(angles)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), getattr(func, "__name__", "")
        if name not in PRODUCTS or not args or not result.is_floating_point() or not result.numel():
            return result
        terms = args[1][0].numel() if name.startswith("conv") else args[0].shape[-1]
        if terms == 1:  # positions times frequencies, which must never be excused for being in fp16
            return result
        typical = result.square().mean(-1, keepdim=True).sqrt()
        spread = self.unit * result.abs() + FP32.roundoff * math.sqrt(terms) / 2 * typical
        return spread.mul_(self.normal(result)).add_(result)

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.random, dtype=like.dtype)


@contextmanager
def rounding_noise(unit: float) -> Iterator[None]:
    mode = _RoundingNoise(unit)

    def as_if_computed(module: nn.Module, inputs: Any, tables: Any) -> Any:
        """A patched model's lookups are exact, and a file from elsewhere forms its angles in fp32."""
        if not isinstance(module, PositionTables):
            return None
        rope = module.rope
        speeds = rope.schedule.at(1)[slice(None) if module.columns == "pairs" else rope.layout.column_pairs]
        spread = ANGLE_NOISE * inputs[0].max() * torch.from_numpy(speeds).float()
        return tuple(table + spread * mode.normal(table) for table in tables)

    with nn.modules.module.register_module_forward_hook(as_if_computed), mode:
        yield


@contextmanager
def broken_rope(backbone: Backbone, factor: float) -> Iterator[None]:
    """Multiplies RoPE's angles by `factor`. A finished table is turned back to front instead."""
    mode = _Angles(lambda angles: angles * factor)
    kinds = {type(module) for _, module in rope_modules(backbone.module)}
    # With no module to go by, every angle in the model counts as RoPE's.
    mode.active = not kinds

    def enter(module: nn.Module, _: Any) -> None:
        if type(module) in kinds:
            mode.active, mode.changed = True, False

    def leave(module: nn.Module, _: Any, result: Any) -> Any:
        if type(module) not in kinds:
            return None
        mode.active = False
        if mode.changed:
            return None
        return tuple(map(_reversed, result)) if isinstance(result, tuple) else _reversed(result)

    with ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(leave))
        stack.enter_context(mode)
        yield


def _reversed(table: Tensor) -> Tensor:
    return table.flip(tuple(range(table.dim() - 1)))
