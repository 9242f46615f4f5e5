"""A trace with the spellings mended that goes no further than torch.export, to learn about the model."""

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes_config

from rope_export.backbones.calling import call, named_tensors, spare_copy, tensors_for
from rope_export.backbones.input_axes import dynamic_dims
from rope_export.backbones.inputs import Inputs
from rope_export.backbones.spellings.mending import Spellings
from rope_export.backbones.tracing.size_branches import Trace
from rope_export.core.dtypes import Dims
from rope_export.core.sizes import Size
from rope_export.graphs.quiet import quiet_exporter


class _Probe(nn.Module):
    def __init__(self, model: nn.Module, names: list[str], spellings: Spellings) -> None:
        super().__init__()
        self.model = spare_copy(model)
        self.names = names
        self.spellings = spellings

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        named = dict(zip(self.names, inputs, strict=True))
        return list(named_tensors(self.spellings.call(self.model, call, self.model, named)).values())


def quick_trace(
    model: nn.Module, inputs: Inputs, spellings: Spellings, size: Size, is_dynamic: bool = True
) -> Trace:
    """Raises whatever the exporter does."""
    examples = tensors_for(model, inputs.make(size))
    dims: dict[str, Dims] = {name: tuple(x.shape) for name, x in examples.items()}
    dims = dynamic_dims(inputs) if is_dynamic else dims
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, dim in enumerate(dims[name]) if isinstance(dim, str)}
        for name in examples
    )
    probe = _Probe(model, list(examples), spellings)
    arguments = tuple(examples.values())
    with quiet_exporter(), shapes_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(probe, arguments, dynamic_shapes=(dynamic,), strict=False)
    return Trace(program, dims, size, spellings.conditions)
