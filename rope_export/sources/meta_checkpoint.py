"""Reads a DINOv3 checkpoint as Meta's code saves it: a state dict in a .pth file, with no config."""

import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rope_export.core.dtypes import BF16
from rope_export.core.errors import RequestError, UnsupportedError, summary
from rope_export.core.schedules import dinov3_periods
from rope_export.sources.grid_specs import dinov3_variants
from rope_export.sources.variant import Variant
from rope_export.system.protection import will_read

if TYPE_CHECKING:
    from torch import Tensor

PERIODS = "rope_embed.periods"
# Meta's code computes its periods in bf16 by default, so they may be off by a few of its roundings.
PERIOD_ROUNDINGS = 4
MAX_NESTING = 8
BUILD_IT = (
    "Build the model with its own code in a function, load the weights there, and pass file.py:function. "
    "If it has a config.json, name its folder."
)
ASSUMED = (
    "The checkpoint does not hold its norms' epsilon, or how it scales the grid. Those of Meta's released "
    "models were taken: 1e-5, and each side by itself."
)


def is_state_file(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() in (".pth", ".pt") and os.path.isfile(name)


@dataclass(frozen=True)
class MetaCheckpoint:
    # The tensors of one DINOv3, by Meta's names.
    state: "dict[str, Tensor]"
    # The base that gives its periods, but for their rounding.
    base: float
    # The names of the file's other tensors, such as a head's.
    others: list[str]

    @classmethod
    def read(cls, path: Path, part: str | None = None) -> Self:
        """Read the file without running any code in it.

        Args:
            path: The .pth file.
            part: A word of the name under which the model lies, if the file has several, such as "teacher".

        Raises:
            RequestError: The file cannot be read, or holds no DINOv3 whose periods follow from a base.
        """
        import torch

        will_read([path])
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise RequestError(
                "It holds more than tensors and plain values, or is no checkpoint. No code in it is run.",
                "Save the model's state_dict() by itself.",
            ) from error
        except Exception as error:  # A damaged file raises many kinds.
            raise RequestError(f"It cannot be read. {summary(error)}", "Download it again.") from error

        tensors = dict(_tensors_in(content, prefix="", depth=0))
        prefix = _prefix_of_model(tensors, part)
        state = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
        if not _has_its_shapes(state):
            raise UnsupportedError("It has DINOv3's periods, and is not DINOv3's transformer.", BUILD_IT)
        others = [name for name in tensors if not name.startswith(prefix)]
        return cls(state, _base_of(state[PERIODS].double().numpy()), others)

    @property
    def width(self) -> int:
        return self.state["cls_token"].shape[-1]

    @property
    def heads(self) -> int:
        # Each period turns two channels on each of the two axes.
        return self.width // (4 * len(self.state[PERIODS]))

    @property
    def registers(self) -> int:
        return self.state["storage_tokens"].shape[-2] if "storage_tokens" in self.state else 0

    def variants(self) -> list[Variant]:
        """Return its RoPE. That has the stored periods, since Meta's model rotates by those."""
        spec = {
            "kind": "dinov3",
            "embed_dim": self.width,
            "num_heads": self.heads,
            "periods": self.state[PERIODS].tolist(),
            "prefix_tokens": 1 + self.registers,
        }
        return dinov3_variants(spec)


def _tensors_in(content: Any, prefix: str, depth: int) -> "Iterator[tuple[str, Tensor]]":
    """Yield each tensor with its dotted name. A training run nests its models under words of its own."""
    import torch

    if isinstance(content, torch.Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, Mapping) and depth < MAX_NESTING:
        for key, value in content.items():
            yield from _tensors_in(value, f"{prefix}{key}.", depth + 1)


def _has_its_shapes(state: "Mapping[str, Tensor]") -> bool:
    """Tell whether the tensors that the RoPE follows from have a DINOv3's shapes."""
    periods = state[PERIODS]
    tokens = [state[name] for name in ("cls_token", "storage_tokens") if name in state]
    if "cls_token" not in state or any(token.dim() != 3 for token in tokens) or periods.dim() != 1:
        return False
    heads, rest = divmod(tokens[0].shape[-1], max(4 * len(periods), 1))
    return len(periods) > 1 and heads > 0 and not rest


def _prefix_of_model(tensors: Mapping[str, Any], part: str | None) -> str:
    prefixes = [name.removesuffix(PERIODS) for name in tensors if name.endswith(PERIODS)]
    if not prefixes:
        raise UnsupportedError(f"It is a file of weights with no {PERIODS}, so not Meta's DINOv3.", BUILD_IT)
    # Every DINOv3 is the part "vision", as it is in a config.
    chosen = [prefix for prefix in prefixes if part in (None, "vision", *prefix.split("."))]
    if len(chosen) != 1:
        names = " and ".join(prefix.removesuffix(".") or "no name" for prefix in prefixes)
        raise RequestError(f"It holds DINOv3 under {names}.", "Give a word of one name with --part.")
    return chosen[0]


def _base_of(periods: np.ndarray) -> float:
    """Return the roundest base that gives these periods. Raises UnsupportedError if none does."""
    count = len(periods)
    exponents = np.arange(count) / count
    if (periods > 0).all() and np.isfinite(periods).all():
        fitted = np.exp(exponents @ np.log(periods) / (exponents @ exponents))
        for digits in range(1, 5):
            base = float(f"{fitted:.{digits}g}")
            expected = dinov3_periods(count, base, None, None)
            if base > 1 and np.allclose(periods, expected, rtol=PERIOD_ROUNDINGS * BF16.roundoff, atol=0):
                return base
    raise UnsupportedError(
        f"Its periods, from {periods[0]:.4g} to {periods[-1]:.4g}, follow from no base. "
        "So it is none of Meta's released models, and its other settings are not known.",
        BUILD_IT,
    )
