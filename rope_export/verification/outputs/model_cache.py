"""The eager model's cache in the form of a file's, for the tensors that the file cannot carry itself."""

import numpy as np

from rope_export.backbones.reference.decoding import Decoder
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import NotRunError
from rope_export.core.scenarios import Step
from rope_export.onnx_files.interface.cache import Cache, along
from rope_export.onnx_files.interface.signature import CacheEntry, Signature

# Only to tell one form of a cache from another. The outputs are held to their budget.
SAME_FORM_WITHIN = 0.05


def unread_presents(signature: Signature) -> dict[str, CacheEntry]:
    """No later step reads them, so they can only be held to the model's own cache."""
    unread = (entry for entry in signature.cache if entry.past is None or signature.needs_full_past)
    return {entry.present: entry for entry in unread if entry.present}


def expected_present(
    decoder: Decoder, entry: CacheEntry, step: Step, actual: np.ndarray
) -> np.ndarray | None:
    if not actual.ndim and "length" in entry.kind:
        return np.array(step.total)
    if not actual.ndim and "window" in entry.kind:
        return decoder.window
    if (kept := _in_files_form(decoder, entry, actual.shape)) is None:
        return None
    if entry.axis is None:
        return kept
    # A sliding layer may keep its window alone, less the token that comes next.
    axis = entry.axis
    least = step.total if decoder.window is None else int(decoder.window) - 1
    if actual.shape[axis] > step.total and not step.past:
        # A buffer of fixed size, whose unused end is the file's own affair.
        return np.concatenate([kept, along(actual, axis, slice(step.total, None)).astype(np.float32)], axis)
    new = step.size.tokens if entry.only_new else min(kept.shape[axis], max(actual.shape[axis], least))
    kept = along(kept, axis, slice(-new, None))
    if step.mask is None or kept.shape != actual.shape:
        return kept
    # The keys of padding are the file's own affair.
    return np.where(np.moveaxis(step.mask[:, None, -new:, None], 2, axis), kept, actual.astype(np.float32))


def hand_over(decoder: Decoder, signature: Signature, cache: Cache, step: Step, feeds: Arrays) -> None:
    """Every past after a skipped step; otherwise those that have no present."""
    for entry in signature.cache:
        if entry.past is None or (entry.present and not step.skipped):
            continue
        if not feeds[entry.past].ndim:
            cache.tensors.pop(entry.past, None)  # the feeder knows a counter's value
            continue
        if (kept := _in_files_form(decoder, entry, feeds[entry.past].shape)) is None:
            raise NotRunError(f"the file needs {entry.past} from the model's cache, which has no such entry")
        own = cache.tensors.get(entry.past) if step.skipped and step.past else None
        if own is not None and entry.axis and not _starts_with(kept, own, entry.axis):
            raise NotRunError("it needs the model's cache, and the file keeps its own in another form")
        cache.tensors[entry.past] = kept


def _in_files_form(decoder: Decoder, entry: CacheEntry, shape: tuple[int, ...]) -> np.ndarray | None:
    kept = decoder.cached(entry.layer, entry.kind)
    if kept is not None and kept.ndim == len(shape) + 1 == 4 and entry.axis == 1:
        return kept.swapaxes(1, 2).reshape(len(kept), kept.shape[2], -1)
    if kept is None or len(shape) != kept.ndim:
        return None
    if entry.axis is None:
        # Keys in a buffer that the operator manages have no counterpart.
        return None if entry.kind in ("key", "value") or kept.shape != shape else kept
    kept = np.moveaxis(kept, 2, entry.axis)
    heads_first = kept.shape[:2] == shape[1::-1] != shape[:2]
    return kept.swapaxes(0, 1) if heads_first else kept


def _starts_with(kept: np.ndarray, own: np.ndarray, axis: int) -> bool:
    start = along(kept, axis, slice(own.shape[axis]))
    if start.shape != own.shape:
        return False
    return bool(np.abs(start - own.astype(np.float32)).max() <= SAME_FORM_WITHIN * np.abs(start).max())
