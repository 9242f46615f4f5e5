"""Traces a model with its spellings mended, to learn about it. It stops at torch.export, short of ONNX."""

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes_config

from rope_export.backbones.calling import call, named_tensors, spare_copy, tensors_for
from rope_export.backbones.input_axes import dynamic_dims
from rope_export.backbones.inputs import Inputs
from rope_export.backbones.spellings.mending import Spellings
from rope_export.backbones.tracing.mended_model import MendedModel
from rope_export.backbones.tracing.size_branches import Trace
from rope_export.core.dtypes import Dims
from rope_export.core.sizes import Size
from rope_export.graphs.quiet import quiet_exporter


class _Probe(MendedModel):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        result = self.run_mended(call, inputs)
        return list(named_tensors(result).values())


def quick_trace(
    model: nn.Module, inputs: Inputs, spellings: Spellings, size: Size, is_dynamic: bool = True
) -> Trace:
    """Trace a copy of the model at `size`. Unless `is_dynamic`, every axis is fixed at that size.

    Raises:
        Exception: Whatever the model or the exporter raises.
    """
    examples = tensors_for(model, inputs.make(size))
    dims: dict[str, Dims]
    if is_dynamic:
        dims = dynamic_dims(inputs)
    else:
        dims = {name: tuple(example.shape) for name, example in examples.items()}
    dynamic_axes = tuple(_dynamic_axes(dims[name]) for name in examples)

    probe = _Probe(spare_copy(model), list(examples), spellings)
    arguments = tuple(examples.values())
    with quiet_exporter(), shapes_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = spellings.tracing(
            lambda: torch.export.export(probe, arguments, dynamic_shapes=(dynamic_axes,), strict=False)
        )
    return Trace(program, dims, size, spellings.conditions)


def _dynamic_axes(dims: Dims) -> dict[int, object]:
    """Mark each named axis as dynamic, in the form that torch.export takes."""
    return {axis: torch.export.Dim.AUTO for axis, dim in enumerate(dims) if isinstance(dim, str)}
