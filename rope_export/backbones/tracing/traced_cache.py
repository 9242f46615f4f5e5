"""Builds a transformers cache from a graph's inputs, and reads the graph's outputs from it."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rope_export.onnx_files.interface.signature import CROSS

# One layer's tensors, by their kinds.
LayerStates = Mapping[str, Tensor]


def cache_of(layers: Sequence[LayerStates], repeated_states: int = 0) -> Any:
    """Return a cache with these tensors. Every layer keeps every token, and a mask makes its window.

    The model is given some of an encoder's states, and appends their keys and values to cross-attention's.
    The first `repeated_states` of those are in the cache already, and so are not appended again.
    """
    from transformers import DynamicCache, EncoderDecoderCache

    own = DynamicCache()
    own.layers += [_layer_of(states) for states in layers]
    if not any(f"{CROSS}key" in states for states in layers):
        return own

    # It is made empty, so that the model makes the keys of whichever states it is given.
    both = EncoderDecoderCache(own, DynamicCache())
    for states in layers:
        layer = _layer_of({kind: states[f"{CROSS}{kind}"] for kind in ("key", "value")})
        layer.update = partial(_append_new, layer.update, repeated_states)
        both.cross_attention_cache.layers.append(layer)
    return both


def _append_new(append: Any, repeated: int, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
    return append(keys[:, :, repeated:], values[:, :, repeated:])


def state_in(cache: Any, index: int, kind: str) -> Tensor:
    """Return a layer's tensor of this kind, once the model has run."""
    if kind.startswith(CROSS):
        return state_in(cache.cross_attention_cache, index, kind.removeprefix(CROSS))
    layer = getattr(cache, "self_attention_cache", cache).layers[index]
    return getattr(layer, f"{kind}s") if kind in ("key", "value") else getattr(layer, f"{kind}_states")[0]


def _layer_of(states: LayerStates) -> Any:
    from transformers import DynamicLayer, cache_utils

    if "key" not in states:
        layer = _with_pure_updates(cache_utils.LinearAttentionLayer)()
    elif "conv" in states or "recurrent" in states:
        layer = _with_pure_updates(cache_utils.LinearAttentionAndFullAttentionLayer)()
    else:
        layer = DynamicLayer()

    if "key" in states:
        # The cache's own way to take a past would add a Concat to the trace for each tensor.
        DynamicLayer.lazy_initialization(layer, states["key"], states["value"])
        layer.keys = states["key"]
        layer.values = states["value"]
    for kind in states.keys() & {"conv", "recurrent"}:
        # States of zeros stand for the start of a sequence, so the model always has some.
        getattr(layer, f"{kind}_states")[0] = states[kind].clone()
        getattr(layer, f"is_{kind}_states_initialized")[0] = True
        layer.has_previous_state[0] = True
    return layer


@cache
def _with_pure_updates(layer_class: type) -> type:
    """Return a subclass that replaces its states where transformers' class writes into them."""

    def update_conv_state(layer: Any, new: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        earlier = layer.conv_states[state_idx]
        joined = torch.cat([earlier, new], dim=-1)
        layer.conv_states[state_idx] = joined[..., -earlier.shape[-1] :]
        return joined

    def update_recurrent_state(layer: Any, new: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        layer.recurrent_states[state_idx] = new
        return new

    methods = {"update_conv_state": update_conv_state, "update_recurrent_state": update_recurrent_state}
    return type(f"Traced{layer_class.__name__}", (layer_class,), methods)
