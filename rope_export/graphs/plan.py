"""A *plan* is everything that decides one graph, with the interface that the graph must then have.

This module does not import torch.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rope_export.core.dtypes import BF16, FP32, Dims, DType, Interface
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.core.packing import Packing
from rope_export.core.position_range import FP16_POSITIONS, FP32_POSITIONS
from rope_export.core.rope import Rope
from rope_export.core.schedules import Dynamic
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.onnx_files.metadata import graph_metadata, position_range
from rope_export.sources.spec_file import spec_text
from rope_export.sources.variant import Variant
from rope_export.verdict.results import Subject

# A graph either applies the rotation to q and k, or returns the tables cos and sin.
GraphKind = Literal["apply", "tables"]

MAX_DIGIT_BITS = 9


def lookup_radices(count: int) -> list[int]:
    """Return the number of rows of each lookup table, lowest digit first, for positions below `count`."""
    bits = max((count - 1).bit_length(), 1)
    levels = math.ceil(bits / MAX_DIGIT_BITS)
    lower_radices = [2 ** math.ceil(bits / levels)] * (levels - 1)
    return [*lower_radices, math.ceil(count / math.prod(lower_radices))]


def require_expressible(rope: Rope, target: Target, max_position: int, fp16_provider: bool = False) -> None:
    """Refuse a range of positions that the target could only get wrong.

    Args:
        rope: The RoPE to export.
        target: What the graph is for.
        max_position: The last position that it must take.
        fp16_provider: Whether it will run on a provider that computes in fp16 only.

    Raises:
        UnsupportedError: The range needs fp32 angles or integer positions, and cannot have them.
    """
    threshold = rope.schedule.threshold
    if isinstance(rope.schedule, Dynamic) and threshold is not None and max_position >= threshold:
        if fp16_provider or not target.computes_angles:
            culprit = "this provider" if target.computes_angles else f"target {target.name}"
            raise UnsupportedError(
                f"From position {threshold} on, dynamic RoPE needs Sin and Cos in fp32, which "
                f"{culprit} lacks.",
                f"Pass --max-position {threshold - 1} for a graph that stops there, or use an fp32 runtime.",
            )
        if max_position >= FP32_POSITIONS:
            raise UnsupportedError(
                f"Dynamic RoPE is computed in fp32, which cannot hold position {max_position}.",
                f"Pass --max-position {FP32_POSITIONS - 1} or less.",
            )

    if not target.has("Gather") and max_position >= FP16_POSITIONS:
        raise UnsupportedError(
            f"Target {target.name} has no Gather, so it counts positions in floats. On a device that "
            f"computes in fp16, those cannot reach {max_position}.",
            f"Keep the sizes and --max-position within position {FP16_POSITIONS - 1}, or use another target.",
        )


@dataclass(frozen=True)
class Plan:
    """What one graph computes, for which target, and in which types and shapes."""

    variant: Variant
    target: Target
    kind: GraphKind
    dtype: DType
    max_position: int
    # The only size that the graph takes, or None if its sizes are dynamic.
    fixed: Size | None = None
    # The numbers of heads, if q and k are `[batch, tokens, heads * head_dim]`.
    packing: Packing | None = None

    def __post_init__(self) -> None:
        if self.packing and self.kind != "apply":
            raise RequestError(
                "--layout applies to q and k, and --graph tables takes neither.", "Leave it out."
            )
        if self.dtype.name not in self.target.dtypes:
            raise UnsupportedError(
                f"Target {self.target.name} has no {self.dtype.name}.",
                f"Use --dtype {' or '.join(self.target.dtypes)}.",
            )
        if self.target.static and not self.fixed:
            raise RequestError(
                f"Target {self.target.name} takes fixed sizes only.",
                f"Add {'--grid HxW' if self.rope.two_dimensional else '--length N'}.",
            )
        if self.target.static_images and self.rope.kind == "grid" and not self.fixed:
            raise RequestError(
                f"Target {self.target.name} takes grids of a fixed size only.", "Add --grid HxW."
            )
        if self.has_range and not self.target.integer_arithmetic:
            raise UnsupportedError(
                f"Target {self.target.name} has no arithmetic on integers, so it cannot take positions.",
                "Use another target. For an image model, `backbone` makes the tables constants.",
            )
        if self.has_range:
            require_expressible(self.rope, self.target, self.max_position)

    @property
    def rope(self) -> Rope:
        return self.variant.rope

    @property
    def constant_tables(self) -> bool:
        return self.rope.kind == "grid" and self.fixed is not None

    @property
    def has_range(self) -> bool:
        """Tell whether positions are looked up, and so end at `max_position`."""
        return self.rope.integer_positions and not self.constant_tables

    @property
    def rotation_dtype(self) -> DType:
        """Return the type to rotate in: fp32 for bf16, in which onnxruntime has no arithmetic on the CPU."""
        return FP32 if self.dtype == BF16 else self.dtype

    @property
    def heads_first(self) -> "Plan":
        """Return the same plan for q and k of `[batch, heads, tokens, head_dim]`."""
        return replace(self, packing=None)

    def computes_angles(self, length: int) -> bool:
        """Tell whether Sin and Cos produce the result when the positions end at `length`."""
        if isinstance(self.rope.schedule, Dynamic):
            return length > self.rope.schedule.threshold
        return not self.rope.integer_positions and not self.constant_tables

    @property
    def inputs(self) -> Interface:
        interface = self._q_and_k(suffix="") if self.kind == "apply" else {}
        if not self.constant_tables:
            name = "grid" if self.rope.kind == "grid" else "position_ids"
            interface[name] = (np.dtype(self.target.index_type), self._position_dims())
        return interface

    @property
    def outputs(self) -> Interface:
        if self.kind == "apply":
            return self._q_and_k(suffix="_rot")
        batch, _, _, tokens = self._dims()
        rows: Dims = (tokens,) if self.rope.two_dimensional else (batch, tokens)
        table = (np.dtype(self.dtype.numpy), (*rows, self.rope.layout.width))
        return {"cos": table, "sin": table}

    @property
    def metadata(self) -> dict[str, str]:
        valid_range = position_range(self.max_position if self.has_range else None)
        if self.rope.kind == "grid":
            valid_range["grid"] = self.fixed.grid if self.fixed else "any"
        metadata = graph_metadata(self.target.name, self.kind, self.dtype.name, valid_range)
        if self.packing:
            metadata |= {"rope_export.layout": "packed"}
        return metadata | {"rope_export.spec": spec_text(self.variant.spec)}

    def subject(self, provider: str) -> Subject:
        """Return what a report says that it is about, for a run of this graph on that provider."""
        label = f"{self.variant.label} at {self.fixed}" if self.fixed else self.variant.label
        return self.variant.subject(self.dtype.name, provider, self.target.name, self.kind, label)

    def _dims(self) -> Dims:
        size = self.fixed
        if size:
            return size.batch, size.heads, size.kv_heads, size.tokens
        return "batch", "heads", "kv_heads", "tokens"

    def _position_dims(self) -> Dims:
        batch, _, _, tokens = self._dims()
        match self.rope.kind:
            case "mrope":
                return (3, batch, tokens)
            case "axial":
                return (tokens, 2)
            case "grid":
                return (2,)
            case _:
                return (batch, tokens)

    def _q_and_k(self, suffix: str) -> Interface:
        batch, heads, kv_heads, tokens = self._dims()
        head_dim = self.rope.layout.head_dim
        q_dims: Dims
        k_dims: Dims
        if self.packing:
            q_dims = (batch, tokens, self.packing.heads * head_dim)
            k_dims = (batch, tokens, self.packing.kv_heads * head_dim)
        else:
            q_dims = (batch, heads, tokens, head_dim)
            k_dims = (batch, kv_heads, tokens, head_dim)
        dtype = np.dtype(self.dtype.numpy)
        return {f"q{suffix}": (dtype, q_dims), f"k{suffix}": (dtype, k_dims)}
