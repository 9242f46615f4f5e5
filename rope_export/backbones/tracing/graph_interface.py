"""Describes what an exported graph takes and gives, and how the model is called with that: its form."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call, named_tensors
from rope_export.backbones.input_axes import dynamic_dims, traced_size
from rope_export.backbones.inputs import Custom, Inputs, Tokens
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import Decoder, ModelStep
from rope_export.backbones.spellings.stored_values import as_fixed
from rope_export.backbones.vision_towers import PIXELS, Patches
from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.errors import RequestError, UnsupportedError, summary
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size

Tensors = dict[str, Tensor]
# This length of the cache is unlike any other length of the trace.
TRACED_PAST = 9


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
    with _explaining_failure(example_size):
        all_outputs, _ = backbone.run(examples, own_outputs_only=True)
        outputs = backbone.exported(all_outputs)
    output_names = [f"output.{name}" if name in examples else name for name in outputs]
    dims = _fixed_dims(examples) if size else _named_dims(inputs)

    if isinstance(inputs, Patches):
        return _tower_form(examples, dims, output_names, is_fixed=bool(size))

    def call_model(model: nn.Module, tensors: Tensors) -> Tensors:
        return backbone.exported(named_tensors(call(model, tensors)))

    return Form(examples, dims, output_names, call_model)


def _fixed_dims(examples: Arrays) -> dict[str, Dims]:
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


def cached_form(backbone: Backbone, size: Size | None, past: int | None) -> Form:
    """Return the form of a decoder's graph that takes and gives its KV cache.

    Args:
        size: The size of the new tokens, or None for a dynamic graph.
        past: The number of tokens in the cache that is traced.

    Raises:
        UnsupportedError: The model is no decoder, gives no logits, or caches more than keys and values.
        RequestError: The model does not run.
    """
    inputs = backbone.inputs
    example_size = size or traced_size(inputs)
    if not isinstance(inputs, Tokens) or not backbone.takes("cache") or not backbone.causal:
        raise UnsupportedError(
            "--cache and --target genai are for transformers' decoders, and this model is none.",
            "Leave them out.",
        )
    past = past or TRACED_PAST
    batch = example_size.batch
    tokens = example_size.tokens

    # A short run shows the outputs, and the shapes of the cache.
    decoder = Decoder(backbone, keeps_cache=True)
    short = Size(2, batch=batch)
    with _explaining_failure(short):
        outputs = decoder.run(ModelStep(Step(short), inputs.make(short)))
    if "logits" not in outputs:
        raise UnsupportedError(
            "The model gives no logits.", "Return one with its head, such as LlamaForCausalLM."
        )

    examples = {
        "input_ids": inputs.make(example_size)[inputs.name],
        "attention_mask": np.ones((batch, past + tokens), np.int64),
        "position_ids": np.tile(np.arange(tokens), (batch, 1)),
    }
    dims: dict[str, Dims] = {
        "input_ids": ("batch", "tokens"),
        "attention_mask": ("batch", "total"),
        "position_ids": ("batch", "tokens"),
    }
    presents: dict[str, Dims] = {}
    for layer, kind, cached in decoder.keys_and_values():
        heads = cached.shape[1]
        width = cached.shape[3]
        past_name = f"past_key_values.{layer}.{kind}"
        examples[past_name] = np.zeros((batch, heads, past, width), np.float32)
        dims[past_name] = "batch", heads, "past", width
        presents[f"present.{layer}.{kind}"] = "batch", heads, "total", width

    if size:
        dims = _fixed_dims(examples)
    return Form(examples, dims, ["logits", *presents], _step, presents, has_cache=True)


def _step(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensors:
    """Run one step of decoding, and return the logits and then each layer's keys and values.

    Every layer keeps every token. The mask that the model makes holds a sliding layer to its window.
    """
    from transformers import DynamicCache, DynamicLayer

    ids, mask, positions, *pasts = inputs.values()
    cache = DynamicCache()
    for keys, values in zip(pasts[::2], pasts[1::2], strict=True):
        # The cache's own way to take a past would add a Concat to the trace for each tensor.
        layer = DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys = keys
        layer.values = values
        cache.layers.append(layer)
    result = model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
    presents = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return {str(index): tensor for index, tensor in enumerate([result.logits, *presents])}


@contextmanager
def _explaining_failure(size: Size) -> Iterator[None]:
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
