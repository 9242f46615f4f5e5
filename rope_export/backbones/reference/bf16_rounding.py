"""Handles a model with fp32 weights that rounds to bf16 on the way, as DINOv3 does around its rotation.

onnxruntime has no bf16 arithmetic, so a graph keeps fp32 there. It is held to the model without that
rounding, which is far stricter than a budget for bf16, as long as the rounding leaves the RoPE as it is.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from rope_export.backbones.calling import call, spare_copy, tensors_for
from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.inputs import Inputs
from rope_export.backbones.recognition.by_value import EagerTable, tables_in
from rope_export.backbones.spellings.operators import InFp32
from rope_export.core.errors import UnsupportedError
from rope_export.core.sizes import Size
from rope_export.core.trial_sizes import BF16_PROBE
from rope_export.graphs.quiet import quiet_exporter

BF16_NOTE = "The model rounds to bf16 inside. The outputs were compared with the model in fp32 throughout."
IN_FP32 = "Form the positions and the angles in fp32, and check that the weights still work so."
# A grid has angles of a turn or two, which lose up to 0.06 in bf16.
MAX_CHANGE_ON_GRID = 0.1
# In a sequence the angles grow without end, so nothing but cos and sin themselves may be rounded.
MAX_CHANGE_IN_SEQUENCE = 2**-7


def without_bf16() -> InFp32:
    """Return a context in which whatever would be computed in bf16 is computed in fp32."""
    return InFp32([torch.bfloat16], lambda _: None)


class _AutocastWatcher(InFp32):
    saw_autocast = False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_autocast |= torch.is_autocast_enabled("cpu")
        return func(*args, **kwargs)


def is_only_rounded(model: nn.Module, inputs: Inputs) -> bool:
    """Tell whether a model rounds to bf16 somewhere, and was seen to have the same RoPE without that.

    Raises:
        UnsupportedError: The rounding changes the model's RoPE, or the model turns autocast on.
    """

    def run(size: Size) -> None:
        call(spare_copy(model), tensors_for(model, inputs.make(size)))

    small = replace(traced_size(inputs), batch=1)
    if not _rounds_to_bf16(partial(run, small)):
        return False

    for size in (*BF16_PROBE.of(inputs.grid), small):
        try:
            rounded_tables = tables_in(partial(run, size))
            with without_bf16():
                fp32_tables = tables_in(partial(run, size))
        except Exception:  # a model raises whatever its code does
            continue
        max_change = MAX_CHANGE_ON_GRID if inputs.grid else MAX_CHANGE_IN_SEQUENCE
        _require_same_tables(rounded_tables, fp32_tables, max_change)
        return True

    # Nothing showed that the rounding leaves the RoPE as it is, so the reference keeps it.
    return False


def _rounds_to_bf16(run: Callable[[], None]) -> bool:
    """Tell whether a run computes anything in bf16. Raises UnsupportedError if it turns autocast on."""
    roundings = list[str]()
    watcher = _AutocastWatcher([torch.bfloat16], roundings.append)
    with suppress(Exception), quiet_exporter(), torch.no_grad(), watcher:  # a later run says why not
        run()
    if watcher.saw_autocast:
        raise UnsupportedError("The model turns torch.autocast on, which a graph cannot follow.", IN_FP32)
    return bool(roundings)


def _require_same_tables(rounded: list[EagerTable], in_fp32: list[EagerTable], max_change: float) -> None:
    changes = [
        float((a.values - b.values).abs().max())
        for a, b in zip(rounded, in_fp32, strict=False)
        if a.values.shape == b.values.shape
    ]
    change = max(changes, default=0)
    if change > max_change:
        raise UnsupportedError(
            f"The model forms its angles in bf16, which changes cos and sin by {change:.2f}. "
            "A graph in fp32 would be another model.",
            IN_FP32,
        )
