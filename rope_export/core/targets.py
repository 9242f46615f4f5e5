"""Targets: what a graph may contain. The data is in models/targets."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from rope_export.core.errors import choose


@dataclass(frozen=True)
class Target:
    """A runtime or device that a graph is made for, with its limits."""

    name: str
    summary: str
    source: str
    # The versions that rope-export writes.
    opset: int
    ir_version: int
    # The latest versions that a file from elsewhere may have.
    max_opset: int | None = None
    max_ir_version: int | None = None
    # The vendor's runtime that our graphs were run on, or None if the target only follows documents.
    ran_on: str | None = None
    # The vendor's tools, the usual one first. Each runs whenever it is installed.
    providers: tuple[str, ...] = ()
    # None allows every operator.
    operators: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16")
    index_type: str = "int64"
    max_rank: int | None = None
    # Whether every size must be fixed.
    static: bool = False
    # Whether an image's must be, though a sequence may have any length.
    static_images: bool = False
    # Whether a whole model may take several samples at once.
    batches: bool = True
    fp16_only: bool = False
    # Some of its devices compute in fp16, or narrow the angles at least.
    may_be_fp16: bool = False
    narrows_angles: bool = False
    # Whether NaN passes through its Softmax.
    keeps_nan: bool = True
    # Whether it takes Reshape's allowzero, a Slice with steps, and a Slice whose bounds are computed.
    allowzero: bool = True
    strided_slice: bool = True
    computed_slice: bool = True
    # Whether it takes a Where whose inputs differ in shape, and computes with integers at all.
    broadcast_where: bool = True
    integer_arithmetic: bool = True
    # Its converter knows attention only if q and k are each scaled by the root of the scale.
    scales_q_and_k: bool = False
    # Whether a rotation, an attention layer and a norm are one node each.
    fused: bool = False
    # Swap channels by Reshape and Gather, which a CPU does faster than Split and Concat.
    swap_by_gather: bool = False
    # Whether onnxruntime's own operators are at home.
    runtime_operators: bool = False
    # Whether ONNX's own Attention is too. If not, only layers that can be MultiHeadAttention are fused.
    standard_attention: bool = True
    # Whether attention is GroupQueryAttention, whose tables have a row for each position.
    group_query: bool = False
    # The findings that are only warnings on this target.
    warning_codes: tuple[str, ...] = ()

    def has(self, *operators: str) -> bool:
        return self.operators is None or set(operators) <= set(self.operators)

    @property
    def has_vendor(self) -> bool:
        """Whether a vendor's tool has the last word on a graph for it, even if none runs here."""
        return self.operators is not None or bool(self.providers)

    @property
    def runs_in_fp16(self) -> bool:
        """Whether a graph for it must be right with every float in fp16."""
        return self.fp16_only or self.may_be_fp16

    @property
    def gathers_channels(self) -> bool:
        """Whether channels are reordered and repeated by a Gather on the last axis.

        NPU compilers all get that right, and RKNN's does not a product with a permutation, or Concat(x, x).
        """
        return self.fp16_only and self.has("Gather")

    @property
    def wants_lookups(self) -> bool:
        """Whether cos and sin should come from lookup tables."""
        return self.narrows_angles or not self.computes_angles

    @property
    def computes_angles(self) -> bool:
        """Whether it has Sin and Cos, and keeps floats in fp32."""
        return self.has("Sin", "Cos") and not self.runs_in_fp16


@cache
def targets() -> dict[str, Target]:
    """Return every target by its name, the most general first."""
    loaded = []
    for file in files("rope_export.models").joinpath("targets").iterdir():
        fields = tomllib.loads(file.read_text("utf-8"))
        fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        loaded.append(Target(file.name.removesuffix(".toml"), **fields))
    loaded.sort(
        key=lambda target: (
            target.has_vendor,
            target.group_query,
            target.runtime_operators,
            target.fused,
            target.name,
        )
    )
    return {target.name: target for target in loaded}


def parse_target(name: str) -> Target:
    return targets()[choose("target", name, targets())]
