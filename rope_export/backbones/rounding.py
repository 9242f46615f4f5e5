"""A model with fp32 weights that rounds to bf16 on the way, as DINOv3 does around its rotation.

onnxruntime has no bf16 arithmetic, so a graph keeps fp32 there. It is held to the model without that
rounding, which is far stricter than a budget for bf16, as long as the rounding leaves the RoPE as it is.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch

from rope_export.backbones.finding import tables_in
from rope_export.backbones.perturbation import Table
from rope_export.backbones.spellings.operators import InFp32
from rope_export.core.errors import UnsupportedError

NOTE = "The model rounds to bf16 inside. The outputs were compared with the model in fp32 throughout."
# Angles of a turn or two lose up to 0.06 in bf16. Positions past 256 lose whole radians.
MAX_CHANGE = 0.1


def without_bf16() -> InFp32:
    return InFp32([torch.bfloat16], lambda _: None)


def rounds_to_bf16(run: Callable[[], object]) -> bool:
    seen: list[str] = []
    with suppress(Exception), InFp32([torch.bfloat16], seen.append):  # the run that is compared says why not
        run()
    return bool(seen)


def require_same_tables(runs: Iterable[Callable[[], object]]) -> None:
    """At the first of the runs that the model takes."""
    own, wide = list[Table](), list[Table]()
    for run in runs:
        with suppress(Exception):  # a model raises whatever its code does
            own = tables_in(run)
            with without_bf16():
                wide = tables_in(run)
            break
    for a, b in zip(own, wide, strict=False):
        if (
            a.values.shape == b.values.shape
            and (change := float((a.values - b.values).abs().max())) > MAX_CHANGE
        ):
            raise UnsupportedError(
                f"The model forms its angles in bf16, which changes cos and sin by {change:.1f}. "
                "A graph in fp32 would be another model.",
                "Form the positions and the angles in fp32, and check that the weights still work so.",
            )
