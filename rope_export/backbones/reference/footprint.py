"""What can be said of a size without running the model there: the memory that it takes, and its limits."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from rope_export.backbones.calling import call, spare_copy
from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.noise import ATTENTION
from rope_export.core.errors import summary
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.graphs.quiet import quiet_exporter
from rope_export.system.memory import available_memory

# In fp32: in the model, with noise, and in the runtime, each before and after one operator.
BYTES_PER_VALUE = 4 * 6
# For a model that does not run at the size that is measured.
USUAL_HEADS = 16
USUAL_WIDTH = 4096


class _Largest(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.scores = self.activations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name == ATTENTION and len(args) > 1:
            self.scores = max(self.scores, args[0][..., 0].numel() * args[1].shape[-2])
        elif isinstance(result, Tensor) and name == "softmax":
            self.scores = max(self.scores, result.numel())
        elif isinstance(result, Tensor) and name in ("linear", "addmm"):
            self.activations = max(self.activations, result.numel())
        return result


class Footprint:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._small = replace(traced_size(backbone.inputs), batch=1)
        # This is only an estimate. If the model raises, the usual sizes serve.
        with suppress(Exception), _Largest() as largest:
            backbone.run(backbone.inputs.make(self._small))
        self._heads = largest.scores / self._small.tokens**2 or USUAL_HEADS
        self._width = largest.activations / self._small.tokens or USUAL_WIDTH

    def fits_in_memory(self, step: Step) -> bool:
        values = step.size.batch * step.size.tokens * (self._heads * step.total + self._width)
        return BYTES_PER_VALUE * values < 0.7 * available_memory()

    def limit_at(self, size: Size) -> str | None:
        """Why the model cannot run at a size, if its shapes alone show that."""
        return None if self._shape_error(self._small) else self._shape_error(size)

    def _shape_error(self, size: Size) -> str | None:
        module = self._backbone.module
        try:
            spare = spare_copy(module)
            arrays = self._backbone.inputs.make(size)
            with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad(), quiet_exporter():
                call(spare, {name: mode.from_tensor(torch.from_numpy(x)) for name, x in arrays.items()})
        except Exception as error:  # a model raises whatever its code does
            return summary(error)
        return None
