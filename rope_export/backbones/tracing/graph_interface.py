"""What an exported graph takes and gives, and how the model is called with that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call, named_tensors
from rope_export.backbones.input_axes import dynamic_dims, traced_size
from rope_export.backbones.inputs import Custom, Tokens
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import Decoder, ModelStep
from rope_export.backbones.spellings.stored_values import as_fixed
from rope_export.backbones.vision_towers import PIXELS, Patches
from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.errors import RequestError, UnsupportedError, summary
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size

Tensors = dict[str, Tensor]
# Unlike any other length of the trace.
TRACED_PAST = 9


@dataclass(frozen=True)
class Form:
    examples: Arrays
    # The name of each dynamic axis, and the length of each other one.
    dims: dict[str, Dims]
    outputs: list[str]
    call: Callable[[Any, Tensors], Tensors]
    # Where the exporter's own formula for an output's axes would say less.
    output_dims: dict[str, Dims] = field(default_factory=dict)
    # The inputs that are left out of a graph that does not read them.
    optional: list[str] = field(default_factory=list)


def plain_form(backbone: Backbone, size: Size | None) -> Form:
    inputs = backbone.inputs
    at = size or traced_size(backbone.inputs)
    examples = inputs.make(at)
    outputs = _running(at, lambda: backbone.exported(backbone.run(examples, own_outputs_only=True)[0]))
    dims = {name: array.shape for name, array in examples.items()} if size else dynamic_dims(inputs)
    if isinstance(inputs, Custom) and not size:
        dims = {
            name: tuple(map(partial(inputs.axis_name, name), range(len(own)), own))
            for name, own in dims.items()
        }
    names = [f"output.{name}" if name in examples else name for name in outputs]
    if not isinstance(inputs, Patches):
        return Form(examples, dims, names, lambda model, x: backbone.exported(named_tensors(call(model, x))))
    taken = [PIXELS] if size else list(examples)
    constants = {name: as_fixed(torch.tensor(examples[name])) for name in examples if name not in taken}
    return Form(
        {name: examples[name] for name in taken},
        {name: dims[name] for name in taken},
        names,
        lambda model, x: named_tensors(model.laid_out(**x, **constants)),
        optional=taken[1:],
    )


def cached_form(backbone: Backbone, size: Size | None, past: int | None) -> Form:
    inputs = backbone.inputs
    at = size or traced_size(backbone.inputs)
    if not isinstance(inputs, Tokens) or not backbone.takes("cache") or not backbone.causal:
        raise UnsupportedError(
            "--cache is for transformers' decoders, and this model is none.", "Leave it out."
        )
    past = past or TRACED_PAST
    decoder = Decoder(backbone, keeps_cache=True)
    short = Size(2, batch=at.batch)
    if "logits" not in _running(short, lambda: decoder.run(ModelStep(Step(short), inputs.make(short)))):
        raise UnsupportedError(
            "The model gives no logits.", "Return one with its head, such as LlamaForCausalLM."
        )
    examples = {
        "input_ids": inputs.make(at)[inputs.name],
        "attention_mask": np.ones((at.batch, past + at.tokens), np.int64),
        "position_ids": np.tile(np.arange(at.tokens), (at.batch, 1)),
    }
    dims: dict[str, Dims] = {name: ("batch", "total" if "mask" in name else "tokens") for name in examples}
    presents: dict[str, Dims] = {}
    for index, kind, kept in decoder.keys_and_values():
        heads = kept.shape[1]
        width = kept.shape[3]
        examples[f"past_key_values.{index}.{kind}"] = np.zeros((at.batch, heads, past, width), np.float32)
        dims[f"past_key_values.{index}.{kind}"] = "batch", heads, "past", width
        presents[f"present.{index}.{kind}"] = "batch", heads, "total", width
    dims = {name: array.shape for name, array in examples.items()} if size else dims
    return Form(examples, dims, ["logits", *presents], _step, presents)


def _step(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensors:
    """Every layer keeps every token. The mask that the model makes holds a sliding layer to its window."""
    from transformers import DynamicCache

    ids, mask, positions, *pasts = inputs.values()
    cache = DynamicCache(zip(pasts[::2], pasts[1::2], strict=True))
    result = model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
    presents = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return {str(index): tensor for index, tensor in enumerate([result.logits, *presents])}


def _running(size: Size, run: Callable[[], Arrays]) -> Arrays:
    try:
        return run()
    except RequestError:
        raise
    except Exception as error:  # a model raises whatever its code does
        raise RequestError(
            f"The model does not run in PyTorch at {size}. {summary(error)}",
            "Check the description of its inputs, or give a size that it takes with --grid or --length.",
        ) from error
