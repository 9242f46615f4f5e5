"""The eager model's cache in the form of a file's, for the tensors that the file cannot carry itself.

A *past* is an input that takes a tensor of the cache, and a *present* is an output that returns one.
"""

import numpy as np

from rope_export.backbones.reference.decoding import Decoder
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import NotRunError
from rope_export.core.scenarios import Step
from rope_export.onnx_files.interface.cache import Cache, along
from rope_export.onnx_files.interface.signature import CacheEntry, Signature

# This only tells one form of a cache from another. The outputs are held to their budget.
SAME_FORM_WITHIN = 0.05


def unread_presents(signature: Signature) -> dict[str, CacheEntry]:
    """Return the presents that no later step reads, which can only be held to the model's own cache."""
    unread = (entry for entry in signature.cache if entry.past is None or signature.needs_full_past)
    return {entry.present: entry for entry in unread if entry.present}


def expected_present(
    decoder: Decoder, entry: CacheEntry, step: Step, actual: np.ndarray
) -> np.ndarray | None:
    """Return what a present should hold, or None if the model's cache has no counterpart of it.

    Args:
        decoder: The model, after it has run the step.
        entry: The tensor of the file's cache.
        step: The step that both have just run.
        actual: The file's present. It gives the shape, and the values that are the file's own affair.
    """
    if not actual.ndim and "length" in entry.kind:
        return np.array(step.total)
    if not actual.ndim and "window" in entry.kind:
        return decoder.window
    cached = _in_files_form(decoder, entry, actual.shape)
    if cached is None or entry.axis is None:
        return cached

    axis = entry.axis
    # A sliding layer may keep its window alone, less the token that comes next.
    fewest_tokens = step.total if decoder.window is None else int(decoder.window) - 1
    if actual.shape[axis] > step.total and not step.past:
        # The present is a buffer of fixed size, whose unused end is the file's own affair.
        unused_end = along(actual, axis, slice(step.total, None)).astype(np.float32)
        return np.concatenate([cached, unused_end], axis)

    if entry.only_new:
        kept_tokens = step.size.tokens
    else:
        kept_tokens = min(cached.shape[axis], max(actual.shape[axis], fewest_tokens))
    cached = along(cached, axis, slice(-kept_tokens, None))
    if step.mask is None or cached.shape != actual.shape:
        return cached

    # The keys of padding are the file's own affair.
    is_real_token = np.moveaxis(step.mask[:, None, -kept_tokens:, None], 2, axis)
    return np.where(is_real_token, cached, actual.astype(np.float32))


def hand_over(decoder: Decoder, signature: Signature, cache: Cache, step: Step, feeds: Arrays) -> None:
    """Fill the file's cache from the model's: every past after a skipped step, or else those with no present.

    Args:
        decoder: The model, after it has run the step.
        signature: The file's signature.
        cache: The file's cache, which is changed.
        step: The step that has just ended.
        feeds: The file's inputs at that step, which give the form of each past.

    Raises:
        NotRunError: The model's cache lacks a tensor, or keeps it in another form.
    """
    for entry in signature.cache:
        if entry.past is None or (entry.present and not step.skipped):
            continue
        if not feeds[entry.past].ndim:
            # The feeder knows a counter's value.
            cache.tensors.pop(entry.past, None)
            continue

        from_model = _in_files_form(decoder, entry, feeds[entry.past].shape)
        if from_model is None:
            raise NotRunError(f"the file needs {entry.past} from the model's cache, which has no such entry")
        from_file = cache.tensors.get(entry.past) if step.skipped and step.past else None
        if (
            from_file is not None
            and entry.axis is not None
            and not _starts_with(from_model, from_file, entry.axis)
        ):
            raise NotRunError(f"{entry.past} would come from the model's cache, which has another layout")
        cache.tensors[entry.past] = from_model


def _in_files_form(decoder: Decoder, entry: CacheEntry, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the model's cached tensor with its axes arranged as in a file's tensor of this shape."""
    cached = decoder.cached(entry.layer, entry.kind)
    if cached is None or entry.is_cross:
        return cached
    if cached.ndim == 4 and len(shape) == 3 and entry.axis == 1:
        # The file packs its heads, as `[batch, tokens, heads * head_dim]`.
        return cached.swapaxes(1, 2).reshape(len(cached), cached.shape[2], -1)
    if len(shape) != cached.ndim:
        return None

    if entry.axis is None:
        # Keys in a buffer that the operator manages have no counterpart.
        if entry.kind in ("key", "value") or cached.shape != shape:
            return None
        return cached

    cached = np.moveaxis(cached, 2, entry.axis)
    leading = shape[:2]
    heads_before_batch = cached.shape[:2] == leading[::-1] and cached.shape[:2] != leading
    return cached.swapaxes(0, 1) if heads_before_batch else cached


def _starts_with(from_model: np.ndarray, from_file: np.ndarray, axis: int) -> bool:
    """Tell whether the model's tensor begins, along this axis, with roughly the file's."""
    start = along(from_model, axis, slice(from_file.shape[axis]))
    if start.shape != from_file.shape:
        return False
    largest_error = np.abs(start - from_file.astype(np.float32)).max()
    return bool(largest_error <= SAME_FORM_WITHIN * np.abs(start).max())
