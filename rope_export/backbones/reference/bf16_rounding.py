"""A model with fp32 weights that rounds to bf16 on the way, as DINOv3 does around its rotation.

onnxruntime has no bf16 arithmetic, so a graph keeps fp32 there. It is held to the model without that
rounding, which is far stricter than a budget for bf16, as long as the rounding leaves the RoPE as it is.
"""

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
# By whether the model takes grids. Those have angles of a turn or two, which lose up to 0.06 in bf16. In a
# sequence the angles grow without end, so nothing but cos and sin themselves may be rounded.
MAX_CHANGE = {True: 0.1, False: 2**-7}


def without_bf16() -> InFp32:
    return InFp32([torch.bfloat16], lambda _: None)


class _Noticing(InFp32):
    casts_by_itself = False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.casts_by_itself |= torch.is_autocast_enabled("cpu")
        return func(*args, **kwargs)


def is_only_rounded(model: nn.Module, inputs: Inputs) -> bool:
    """Whether it rounds to bf16 at all. Raises UnsupportedError if that changes its RoPE."""

    def run(size: Size) -> None:
        call(spare_copy(model), tensors_for(model, inputs.make(size)))

    small = replace(traced_size(inputs), batch=1)
    seen = list[str]()
    noticing = _Noticing([torch.bfloat16], seen.append)
    with suppress(Exception), quiet_exporter(), torch.no_grad(), noticing:  # a later run says why not
        run(small)
    if noticing.casts_by_itself:
        raise UnsupportedError("The model turns torch.autocast on, which a graph cannot follow.", IN_FP32)
    own = list[EagerTable]()
    wide = list[EagerTable]()
    for size in (*BF16_PROBE.of(inputs.grid), small) if seen else ():
        with suppress(Exception):  # a model raises whatever its code does
            own = tables_in(partial(run, size))
            with without_bf16():
                wide = tables_in(partial(run, size))
            break
    else:
        # Nothing showed that the rounding leaves the RoPE as it is, so the reference keeps it.
        return False
    pairs = [
        (a.values, b.values) for a, b in zip(own, wide, strict=False) if a.values.shape == b.values.shape
    ]
    if (change := max((float((a - b).abs().max()) for a, b in pairs), default=0)) > MAX_CHANGE[inputs.grid]:
        raise UnsupportedError(
            f"The model forms its angles in bf16, which changes cos and sin by {change:.2f}. "
            "A graph in fp32 would be another model.",
            IN_FP32,
        )
    return True
