"""The form of a decoder's graph that takes and gives its cache, under the names that its consumers expect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.inputs import ENCODER_MASK, ENCODER_STATES, DecoderTokens, Tokens
from rope_export.backbones.model_pieces import EMBEDDINGS
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import Decoder, ModelStep
from rope_export.backbones.tracing.graph_interface import Form, Tensors, explaining_failure, fixed_dims
from rope_export.backbones.tracing.traced_cache import cache_of, state_in
from rope_export.core.dtypes import Arrays, Dims
from rope_export.core.errors import UnsupportedError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.signature import CROSS

# These lengths of the two caches are unlike any other length of the trace.
TRACED_PAST = 9
TRACED_CACHED_SOURCE = 6
# transformers.js calls the recurrent state of these model types "ssm".
MAMBA_TYPES = ("falcon_h1", "granitemoehybrid", "nemotron_h")


@dataclass(frozen=True)
class _Slot:
    """One tensor of the cache."""

    layer: int
    kind: str
    past: str
    present: str
    # Its shape in a short run.
    shape: tuple[int, ...]


def cached_form(
    backbone: Backbone,
    size: Size | None,
    past: int | None,
    takes_embeddings: bool = False,
    counts_positions: bool = False,
) -> Form:
    """Return the form of a decoder's graph that takes and gives its cache.

    Args:
        backbone: The model.
        size: The size of the new tokens, or None for a dynamic graph.
        past: The number of tokens in the cache that is traced.
        takes_embeddings: Whether it takes inputs_embeds in the place of input_ids.
        counts_positions: Whether it does without position_ids, where those would have several axes.

    Raises:
        UnsupportedError: The model is no decoder, gives no logits, or has a cache that is not known.
        RequestError: The model does not run.
    """
    inputs = backbone.inputs
    if not isinstance(inputs, Tokens) or not backbone.takes("cache") or not backbone.causal:
        raise UnsupportedError(
            "--cache and --target genai are for transformers' decoders, and this model is none.",
            "Leave them out.",
        )
    if size and isinstance(inputs, DecoderTokens):
        raise UnsupportedError(
            "An encoder-decoder's decoder with a cache takes no fixed sizes.",
            "Leave out --length and --past.",
        )
    step = Step(size or traced_size(inputs), past=past or TRACED_PAST)
    if isinstance(inputs, DecoderTokens):
        examples, dims = _seq2seq_inputs(inputs, step)
    else:
        examples, dims = _decoder_inputs(backbone, step, takes_embeddings, counts_positions)

    layers = _slots(backbone, step.size.batch)
    presents: dict[str, Dims] = {}
    for slot in _flattened(layers):
        examples[slot.past], dims[slot.past], presents[slot.present] = _past_and_present(slot, step.past)
    if size:
        dims = fixed_dims(examples)
    return Form(examples, dims, ["logits", *presents], partial(_step, layers), presents, has_cache=True)


def has_several_axes(backbone: Backbone) -> bool:
    """Tell whether a text model's positions have an axis each for time, height and width."""
    return any(variant.rope.kind == "mrope" for variant in backbone.variants)


def _decoder_inputs(
    backbone: Backbone, step: Step, takes_embeddings: bool, counts_positions: bool
) -> tuple[Arrays, dict[str, Dims]]:
    """Return the examples and the axes of a decoder's inputs, but for its cache."""
    inputs = backbone.inputs
    assert isinstance(inputs, Tokens)
    ids = inputs.make(step.size)[inputs.name]
    described: dict[str, tuple[np.ndarray, Dims]] = {}
    if takes_embeddings:
        with torch.no_grad():
            embeddings = backbone.module.get_input_embeddings()(torch.from_numpy(ids)).numpy()  # type: ignore[operator]
        described[EMBEDDINGS] = embeddings, ("batch", "tokens", embeddings.shape[-1])
    else:
        described["input_ids"] = ids, ("batch", "tokens")
    described["attention_mask"] = step.real_tokens.astype(np.int64), ("batch", "total")

    positions = Step(step.size).positions_on(3)
    if not has_several_axes(backbone):
        described["position_ids"] = positions[0], ("batch", "tokens")
    elif not counts_positions:
        described["position_ids"] = positions, (3, "batch", "tokens")
    examples = {name: example for name, (example, _) in described.items()}
    return examples, {name: dims for name, (_, dims) in described.items()}


def _seq2seq_inputs(inputs: DecoderTokens, step: Step) -> tuple[Arrays, dict[str, Dims]]:
    """Return the same for the decoder of an encoder-decoder. transformers.js gives it no mask of its own."""
    dims: dict[str, Dims] = {
        inputs.name: ("batch", "tokens"),
        ENCODER_STATES: ("batch", "source", inputs.state_width),
    }
    if inputs.pads_states:
        dims[ENCODER_MASK] = "batch", "source"
    arrays = inputs.make(step.size)
    return {name: arrays[name] for name in dims}, dims


def _slots(backbone: Backbone, batch: int) -> list[list[_Slot]]:
    """Return the tensors of each layer's cache, as a short run shows them."""
    decoder = Decoder(backbone, keeps_cache=True)
    short = Size(2, batch=batch)
    with explaining_failure(short):
        outputs = decoder.run(ModelStep(Step(short), backbone.inputs.make(short)))
    if "logits" not in outputs:
        raise UnsupportedError(
            "The model gives no logits.", "Return one with its head, such as LlamaForCausalLM."
        )
    return [
        [_Slot(index, kind, *_names(backbone, index, kind), array.shape) for kind, array in states]
        for index, states in enumerate(decoder.states())
    ]


def _names(backbone: Backbone, layer: int, kind: str) -> tuple[str, str]:
    """Return the names of a past and its present."""
    config: Any = backbone.module.config
    if kind == "recurrent" and config.model_type in MAMBA_TYPES:
        kind = "ssm"
    if not kind.endswith(("key", "value")):
        return f"past_{kind}.{layer}", f"present_{kind}.{layer}"
    if isinstance(backbone.inputs, DecoderTokens):
        kind = kind.replace("_", ".") if kind.startswith(CROSS) else f"decoder.{kind}"
    return f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"


def _past_and_present(slot: _Slot, past: int) -> tuple[np.ndarray, Dims, Dims]:
    """Return an example of a past, its axes, and those of its present."""
    batch, *others = slot.shape
    if not slot.kind.endswith(("key", "value")):
        return np.zeros(slot.shape, np.float32), ("batch", *others), ("batch", *others)
    heads, _, width = others
    if slot.kind.startswith(CROSS):
        length, past_axis, present_axis = TRACED_CACHED_SOURCE, "cached_source", "source"
    else:
        length, past_axis, present_axis = past, "past", "total"
    example = np.zeros((batch, heads, length, width), np.float32)
    return example, ("batch", heads, past_axis, width), ("batch", heads, present_axis, width)


def _flattened(layers: Sequence[Sequence[_Slot]]) -> Iterator[_Slot]:
    for slots in layers:
        yield from slots


def _step(layers: Sequence[Sequence[_Slot]], model: nn.Module, inputs: Tensors) -> Tensors:
    """Run one step of decoding, and return the logits and then each layer's part of the cache."""
    arguments = dict(inputs)
    pasts = [{slot.kind: arguments.pop(slot.past) for slot in slots} for slots in layers]
    repeated_states = 0
    if ENCODER_STATES in arguments:
        # The model gets the states whose keys are not cached: all in the first step, and later none, so that
        # one graph with no If serves for both. It always gets the last, since an empty tensor has no heads.
        cached = pasts[0][f"{CROSS}key"].shape[2]
        first = torch.sym_min(cached, arguments[ENCODER_STATES].shape[1] - 1)
        repeated_states = cached - first
        arguments |= _states_from(first, arguments)
    elif "position_ids" not in arguments:
        counts = arguments["attention_mask"].cumsum(-1)
        arguments["position_ids"] = counts[:, -arguments["input_ids"].shape[1] :] - 1

    cache = cache_of(pasts, repeated_states)
    result = model(**arguments, cache=cache, use_cache=True)
    presents = {slot.present: state_in(cache, slot.layer, slot.kind) for slot in _flattened(layers)}
    return {"logits": result.logits} | presents


def _states_from(first: int, arguments: Tensors) -> Tensors:
    """Return the encoder's states from this one on, and the mask of them all."""
    states = arguments[ENCODER_STATES]
    real: Tensor = arguments.get(ENCODER_MASK, states.new_ones(states.shape[:2]))
    # The model would make a mask as long as the states that it is given. It takes one of four axes as it is.
    mask = torch.where(real != 0, 0, torch.finfo(states.dtype).min).to(states.dtype)
    return {ENCODER_STATES: states[:, first:], ENCODER_MASK: mask[:, None, None]}
