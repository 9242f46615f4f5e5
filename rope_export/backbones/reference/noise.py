"""Runs an eager model with noise of the size of its rounding."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rope_export.core.dtypes import FP32
from rope_export.core.float64 import ANGLE_NOISE
from rope_export.graphs.tables import PositionTables

# The position of the angle among the arguments.
ANGLE_ARGUMENT = {"sin": 0, "cos": 0, "polar": 1}
PRODUCTS = ("linear", "matmul", "__matmul__", "bmm", "baddbmm", "addmm", "conv1d", "conv2d", "conv3d")
ATTENTION = "scaled_dot_product_attention"
# A prime, so that no row of a tensor meets the same noise as the next.
POOL_SIZE = 1_000_003
MAX_AXES = 4


@cache
def _pool() -> Tensor:
    """Drawing fresh noise for the attention scores would take longer than the model does."""
    return torch.randn(POOL_SIZE, generator=torch.Generator().manual_seed(0)).repeat(2)


class _RoundingNoise(TorchFunctionMode):
    """Every product gets the error of one rounding to `unit` and of its sum in fp32; every angle, fp32's."""

    def __init__(self, unit: float, seed: int) -> None:
        super().__init__()
        self._unit = unit
        self._random = torch.Generator().manual_seed(seed)
        self._pool = _pool()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        index = ANGLE_ARGUMENT.get(name, len(args))
        if index < len(args) and args[index].is_floating_point():
            args = (
                *args[:index],
                args[index] * (1 + ANGLE_NOISE * self.normal(args[index])),
                *args[index + 1 :],
            )
        if name == ATTENTION and len(args) >= 2:
            # The scores never leave the kernel, so q takes their rounding.
            args = (self._rounded(args[0], args[0].shape[-1]), *args[1:])
        result = func(*args, **kwargs or {})
        if name not in (*PRODUCTS, ATTENTION) or len(args) < 2 or not result.is_floating_point():
            return result
        summed = args[1] if name in ("baddbmm", "addmm") else args[0]
        terms = args[1][0].numel() if name.startswith("conv") else summed.shape[-1]
        # A term for each axis: positions times frequencies, which must never be excused for being in fp16.
        return (
            self._rounded(result, terms) if terms > MAX_AXES and result.numel() and result.dim() else result
        )

    def _rounded(self, result: Tensor, terms: int) -> Tensor:
        typical = torch.linalg.vector_norm(result, dim=-1, keepdim=True) / math.sqrt(result.shape[-1])
        spread = result.abs().mul_(self._unit).add_(typical, alpha=FP32.roundoff * math.sqrt(terms) / 2)
        return spread.mul_(self.normal(result)).add_(result)

    def normal(self, like: Tensor) -> Tensor:
        start = int(torch.randint(POOL_SIZE, (), generator=self._random))
        count = like.numel()
        run = self._pool[start : start + min(count, POOL_SIZE)]
        run = run.repeat(math.ceil(count / POOL_SIZE))[:count] if count > POOL_SIZE else run
        return run.view(like.shape).to(like.dtype)


@contextmanager
def rounding_noise(model: nn.Module, unit: float, seed: int) -> Iterator[None]:
    mode = _RoundingNoise(unit, seed)

    def as_if_computed(module: PositionTables, inputs: Any, tables: Any) -> Any:
        """A patched model's lookups are exact, and a file from elsewhere forms its angles in fp32."""
        rope = module.rope
        frequencies = rope.schedule.at(1)[
            slice(None) if module.columns == "pairs" else rope.layout.column_pairs
        ]
        spread = ANGLE_NOISE * inputs[0].max() * torch.from_numpy(frequencies).float()
        return tuple(table + spread * mode.normal(table) for table in tables)

    with ExitStack() as hooks, mode:
        for module in model.modules():
            if isinstance(module, PositionTables):
                hooks.enter_context(module.register_forward_hook(as_if_computed))
        yield
