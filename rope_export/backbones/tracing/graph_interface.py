"""Describes what an exported graph takes and gives, and how the model is called with that: its form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call, named_tensors
from rope_export.backbones.input_axes import dynamic_dims, traced_size
from rope_export.backbones.inputs import SOUND_MASK, Custom, Inputs, Sound
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.spellings.stored_values import as_fixed
from rope_export.backbones.vision_towers import PIXELS, Patches
from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.errors import RequestError, summary
from rope_export.core.sizes import Size

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Form:
    """A graph's inputs and outputs. `call(model, inputs)` gives the outputs' tensors, in their order."""

    examples: Arrays
    # The name of each dynamic axis, and the length of each other one.
    dims: dict[str, Dims]
    outputs: list[str]
    call: Callable[[Any, Tensors], Tensors]
    # Where the exporter's own formula for an output's axes would say less.
    output_dims: dict[str, Dims] = field(default_factory=dict)
    # The inputs that are left out of a graph that does not read them.
    optional: list[str] = field(default_factory=list)
    has_cache: bool = False


def plain_form(backbone: Backbone, size: Size | None) -> Form:
    """Return the form of a graph without a KV cache. It is fixed at `size`, or dynamic if that is None.

    Raises:
        RequestError: The model does not run at the size that is traced.
    """
    inputs = backbone.inputs
    example_size = size or traced_size(inputs)
    examples = inputs.make(example_size)
    with explaining_failure(example_size):
        all_outputs, _ = backbone.run(examples, own_outputs_only=True)
        outputs = backbone.exported(all_outputs)
    output_names = [f"output.{name}" if name in examples else name for name in outputs]
    dims = fixed_dims(examples) if size else _named_dims(inputs)

    if isinstance(inputs, Patches):
        return _tower_form(examples, dims, output_names, is_fixed=bool(size))

    def call_model(model: nn.Module, tensors: Tensors) -> Tensors:
        return backbone.exported(named_tensors(call(model, tensors)))

    form = Form(examples, dims, output_names, call_model)
    return _without_mask(form) if isinstance(inputs, Sound) and SOUND_MASK in examples else form


def _without_mask(form: Form) -> Form:
    """Return the form of a speech encoder to which every sample is real. transformers.js feeds it no mask."""
    [(name, example)] = ((name, example) for name, example in form.examples.items() if name != SOUND_MASK)
    time_axis = example.shape.index(form.examples[SOUND_MASK].shape[1], 1)

    def call_model(model: nn.Module, tensors: Tensors) -> Tensors:
        # With no mask at all, some models leave out their windows too.
        mask = torch.ones(tensors[name].shape[0], tensors[name].shape[time_axis], dtype=torch.int64)
        return form.call(model, tensors | {SOUND_MASK: mask})

    return replace(form, examples={name: example}, dims={name: form.dims[name]}, call=call_model)


def fixed_dims(examples: Arrays) -> dict[str, Dims]:
    return {name: array.shape for name, array in examples.items()}


def _named_dims(inputs: Inputs) -> dict[str, Dims]:
    """Return the axes of dynamic inputs. A `Custom` may have its own names for them."""
    dims = dynamic_dims(inputs)
    if isinstance(inputs, Custom):
        for name in dims:
            dims[name] = tuple(inputs.axis_name(name, axis, dim) for axis, dim in enumerate(dims[name]))
    return dims


def _tower_form(examples: Arrays, dims: dict[str, Dims], output_names: list[str], is_fixed: bool) -> Form:
    """Return the form of a vision tower. At a fixed size, every input but the pixels is a constant."""
    input_names = [PIXELS] if is_fixed else list(examples)
    constants = {name: as_fixed(torch.tensor(examples[name])) for name in examples if name not in input_names}
    return Form(
        {name: examples[name] for name in input_names},
        {name: dims[name] for name in input_names},
        output_names,
        lambda tower, tensors: named_tensors(tower.laid_out(**tensors, **constants)),
        optional=input_names[1:],
    )


@contextmanager
def explaining_failure(size: Size) -> Iterator[None]:
    """Turn whatever the eager model raises in the block into a RequestError."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # a model raises whatever its code does
        raise RequestError(
            f"The model does not run in PyTorch at {size}. {summary(error)}",
            "Check the description of its inputs, or give a size that it takes with --grid or --length.",
        ) from error
