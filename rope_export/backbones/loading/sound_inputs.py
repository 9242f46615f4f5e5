"""Finds by trial how a speech encoder is fed: the shape of its input, and how many samples make a token."""

import bisect
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from rope_export.backbones.calling import MAIN_OUTPUT, call, named_tensors, spare_copy, takes
from rope_export.backbones.inputs import SOUND_MASK, Sound, padding_mask
from rope_export.core.sizes import Size

WAVEFORM = "input_values"
FEATURES = "input_features"
FEATURE_COUNTS = ("num_mel_bins", "feature_size", "input_feat_per_channel", "feature_projection_input_dim")
# An input of this length gives several tokens in any model.
TRIAL_LENGTHS = {WAVEFORM: 2**13, FEATURES: 2**6}
# This gives an input's shape for a batch and a length.
Shaper = Callable[[int, int], tuple[int, ...]]


def sound_inputs(module: nn.Module) -> Sound | None:
    """Return the inputs of a transformers encoder of waveforms or spectrograms, or else None."""
    name = next(iter(inspect.signature(module.forward).parameters), None)
    if name not in TRIAL_LENGTHS or not hasattr(module, "config"):
        return None
    spare = spare_copy(module)
    # Some models cut a waveform into frames, and take only whole ones. Lengths are counted in those.
    frame = next(filter(None, (getattr(layer, "frame_len", 0) for layer in module.modules())), 1)
    for shaper in _shapers(name, module.config):
        tokens_at = partial(_tokens_at, spare, name, shaper, frame)
        length = TRIAL_LENGTHS[name] // frame
        tokens = tokens_at(length)
        if not 0 < tokens < tokens_at(2 * length):
            continue
        # These are the shortest inputs that give one token more, and two more.
        one_more, two_more = (
            bisect.bisect_left(range(2 * length), tokens + more, length, key=tokens_at) for more in (1, 2)
        )
        hop = frame * max(two_more - one_more, 1)
        # The longest input that gives one token suits padded convolutions too.
        first = frame * (one_more - 1) - hop * (tokens - 1)
        make = partial(_arrays, name, shaper, first, hop, takes(module, SOUND_MASK))
        return Sound(make, first_samples=first, samples_per_token=hop)
    return None


def _shapers(name: str, config: Any) -> Iterator[Shaper]:
    if name == WAVEFORM:
        yield lambda batch, length: (batch, length)
        return
    for setting in FEATURE_COUNTS:
        if features := getattr(config, setting, None):
            yield lambda batch, length, features=features: (batch, length, features)  # type: ignore[misc]
            yield lambda batch, length, features=features: (batch, features, length)  # type: ignore[misc]


def _tokens_at(module: nn.Module, name: str, shaper: Shaper, frame: int, frames: int) -> int:
    """Return the number of states that so many frames give, or 0 if the model does not take them."""
    try:
        with torch.no_grad():
            return named_tensors(call(module, {name: torch.zeros(shaper(1, frame * frames))}))[
                MAIN_OUTPUT
            ].shape[1]
    except Exception:  # a model raises whatever its code does
        return 0


def _arrays(name: str, shaper: Shaper, first: int, hop: int, has_mask: bool, size: Size) -> dict[str, Any]:
    length = first + hop * (size.tokens - 1)
    arrays: dict[str, torch.Tensor | np.ndarray] = {name: torch.randn(shaper(size.batch, length))}
    if has_mask:
        arrays[SOUND_MASK] = padding_mask(size.batch, length)
    return arrays
