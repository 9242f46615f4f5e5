"""Estimates without running the model at a size how much memory it takes there, and whether it can run."""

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

# A value is held in fp32 by the model, the noisy model and the runtime, each before and after one operator.
BYTES_PER_VALUE = 4 * 6
USABLE_MEMORY_SHARE = 0.7
# These serve for a model that does not run at the size that is measured.
USUAL_HEADS = 16
USUAL_WIDTH = 4096


class _Largest(TorchFunctionMode):
    """Counts the elements of a run's largest attention scores, and of its largest linear layer's output."""

    def __init__(self) -> None:
        super().__init__()
        self.scores = 0
        self.activations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name == ATTENTION and len(args) > 1:
            queries = args[0][..., 0].numel()
            keys = args[1].shape[-2]
            self.scores = max(self.scores, queries * keys)
        elif isinstance(result, Tensor) and name == "softmax":
            self.scores = max(self.scores, result.numel())
        elif isinstance(result, Tensor) and name in ("linear", "addmm"):
            self.activations = max(self.activations, result.numel())
        return result


class Footprint:
    """Measures a model once at a small size, and scales that to other sizes."""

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
        return BYTES_PER_VALUE * values < USABLE_MEMORY_SHARE * available_memory()

    def limit_at(self, size: Size) -> str | None:
        """Return why the model cannot run at a size, if its shapes alone show that."""
        if self._shape_error(self._small):
            # The model fails on fake tensors at a usual size too, so they show nothing about this one.
            return None
        return self._shape_error(size)

    def _shape_error(self, size: Size) -> str | None:
        """Run the model on fake tensors, which have shapes and no values, and return its error if any."""
        module = self._backbone.module
        try:
            spare = spare_copy(module)
            arrays = self._backbone.inputs.make(size)
            with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad(), quiet_exporter():
                call(spare, {name: mode.from_tensor(torch.from_numpy(x)) for name, x in arrays.items()})
        except Exception as error:  # a model raises whatever its code does
            return summary(error)
        return None
