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
# This is a prime, so that no row of a tensor meets the same noise as the next.
POOL_SIZE = 1_000_003
# A product with up to this many terms has one for each axis of a position: it is positions times frequencies.
MAX_AXES = 4


@cache
def _pool() -> Tensor:
    """Return noise to take slices of. Drawing it afresh for attention scores would outlast the model."""
    return torch.randn(POOL_SIZE, generator=torch.Generator().manual_seed(0)).repeat(2)


class _RoundingNoise(TorchFunctionMode):
    """Gives each product the error of one rounding to `unit` and of its fp32 sum, and each angle fp32's."""

    def __init__(self, unit: float, seed: int) -> None:
        super().__init__()
        self._unit = unit
        self._random = torch.Generator().manual_seed(seed)
        self._pool = _pool()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ANGLE_ARGUMENT:
            args = self._with_noisy_angle(args, ANGLE_ARGUMENT[name])
        if name == ATTENTION and len(args) >= 2:
            # The scores never leave the kernel, so q takes their rounding.
            args = (self._rounded(args[0], args[0].shape[-1]), *args[1:])

        result = func(*args, **kwargs or {})
        if name == "interpolate" and (kwargs or {}).get("mode", "").endswith(("linear", "cubic")):
            return self._resampled(result, args[0])
        if name not in (*PRODUCTS, ATTENTION) or len(args) < 2 or not result.is_floating_point():
            return result

        terms = _summed_terms(name, args)
        # Positions times frequencies must never be excused for being in fp16.
        if terms <= MAX_AXES or not result.numel() or not result.dim():
            return result
        return self._rounded(result, terms)

    def _with_noisy_angle(self, args: Any, index: int) -> Any:
        if index >= len(args) or not args[index].is_floating_point():
            return args
        angle = args[index]
        noisy_angle = angle * (1 + ANGLE_NOISE * self.normal(angle))
        return (*args[:index], noisy_angle, *args[index + 1 :])

    def _rounded(self, result: Tensor, terms: int) -> Tensor:
        """Return `result` with the noise of one rounding, and of a sum of `terms` terms in fp32."""
        typical = torch.linalg.vector_norm(result, dim=-1, keepdim=True) / math.sqrt(result.shape[-1])
        spread = result.abs().mul_(self._unit).add_(typical, alpha=FP32.roundoff * math.sqrt(terms) / 2)
        return spread.mul_(self.normal(result)).add_(result)

    def _resampled(self, result: Tensor, source: Tensor) -> Tensor:
        """Return `result` with the noise of its samples' places in the source, which are in fp32."""
        steepest = max(source.diff(dim=axis).abs().mean().nan_to_num() for axis in range(2, source.dim()))
        return result + FP32.roundoff * max(source.shape[2:]) * steepest * self.normal(result)

    def normal(self, like: Tensor) -> Tensor:
        """Return standard normal noise with a tensor's shape and type."""
        start = int(torch.randint(POOL_SIZE, (), generator=self._random))
        count = like.numel()
        noise = self._pool[start : start + min(count, POOL_SIZE)]
        if count > POOL_SIZE:
            noise = noise.repeat(math.ceil(count / POOL_SIZE))[:count]
        return noise.view(like.shape).to(like.dtype)


def _summed_terms(name: str, args: Any) -> int:
    """Return how many terms a product adds up for each element of its result."""
    if name.startswith("conv"):
        return args[1][0].numel()
    # These two take a bias first.
    left_factor = args[1] if name in ("baddbmm", "addmm") else args[0]
    return left_factor.shape[-1]


@contextmanager
def rounding_noise(model: nn.Module, unit: float, seed: int) -> Iterator[None]:
    """Add noise to what the model computes in the block, like that of a type with unit roundoff `unit`."""
    mode = _RoundingNoise(unit, seed)

    def as_if_computed(module: PositionTables, inputs: Any, tables: Any) -> Any:
        """Add the noise of fp32 angles to the tables of a patched model.

        Its lookups are exact, whereas a file from elsewhere forms its angles in fp32.
        """
        rope = module.rope
        frequencies = rope.schedule.at(1)
        if module.columns != "pairs":
            frequencies = frequencies[rope.layout.column_pairs]
        spread = ANGLE_NOISE * inputs[0].max() * torch.from_numpy(frequencies).float()
        return tuple(table + spread * mode.normal(table) for table in tables)

    with ExitStack() as hooks, mode:
        for module in model.modules():
            if isinstance(module, PositionTables):
                hooks.enter_context(module.register_forward_hook(as_if_computed))
        yield
