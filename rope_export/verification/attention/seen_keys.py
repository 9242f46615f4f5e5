"""Reads which keys a query sees from a run with q at zero, whose result is the mean of their values."""

from dataclasses import replace

import numpy as np

from rope_export.verdict.figures import MaskPair
from rope_export.verification.attention.comparison import Mismatch

# Two vectors with such a cosine point the same way.
PARALLEL = 0.9999
# A picture of a mask has at most this many queries and keys.
SHOWN = 48


def mask_pair(mismatch: Mismatch) -> MaskPair | None:
    """Return both masks around the wrong query, or None if the file's cannot be told from the model's."""
    step = mismatch.step
    tokens = _around(mismatch.token, step.size.tokens)
    in_model = np.zeros((len(tokens), mismatch.answer.values.shape[2]))
    in_file = np.full_like(in_model, np.nan)
    for row, token in enumerate(tokens):
        query = replace(mismatch, token=token)
        seen = keys_seen_in_model(query)
        in_model[row, seen] = 1
        is_real = step.real_tokens[mismatch.sample, step.past + token]
        if is_real and len(seen) and (ends := range_seen_in_file(query, seen[0], seen[-1])):
            in_file[row] = 0
            in_file[row, ends[0] : ends[1] + 1] = 1

    differing_keys = np.flatnonzero((np.abs(in_file - in_model) == 1).any(axis=0))
    if not len(differing_keys):
        return None
    keys = _around(int(differing_keys[0]), in_model.shape[1])
    queries = range(step.past + tokens.start, step.past + tokens.stop)
    return MaskPair(queries, keys, in_file[:, keys], in_model[:, keys], mismatch.scenario.label)


def _around(index: int, count: int) -> range:
    first = max(min(index - SHOWN // 2, count - SHOWN), 0)
    return range(first, min(first + SHOWN, count))


def keys_seen_in_model(mismatch: Mismatch) -> np.ndarray:
    """Return the indices of the keys that the model lets the wrong query see."""
    key_count = mismatch.answer.values.shape[2]
    keys = np.arange(key_count)
    if mismatch.answer.seen is None:
        return keys
    batch, tokens = mismatch.actual.shape[:2]
    is_seen = np.broadcast_to(mismatch.answer.seen, (batch, tokens, key_count))
    return keys[is_seen[mismatch.sample, mismatch.token]]


def range_seen_in_file(mismatch: Mismatch, model_first: int, model_last: int) -> tuple[int, int] | None:
    """Return the first and last key of a range whose mean value is the file's result, if there is one.

    Only ranges that share an end with the model's range, or with the whole sequence, are tried.
    """
    values = mismatch.answer.values[mismatch.sample, 0].astype(np.float64)
    result = mismatch.actual[mismatch.sample, mismatch.token, : values.shape[-1]]
    key_count = len(values)

    start_parts = []
    end_parts = []
    for end in {model_last, key_count - 1}:
        start_parts.append(np.arange(end + 1))
        end_parts.append(np.full(end + 1, end))
    for start in {model_first, 0}:
        start_parts.append(np.full(key_count - start, start))
        end_parts.append(np.arange(start, key_count))
    starts = np.concatenate(start_parts)
    ends = np.concatenate(end_parts)

    running_sums = np.pad(values.cumsum(axis=0), ((1, 0), (0, 0)))
    agreement = cosines(running_sums[ends + 1] - running_sums[starts], result)
    if agreement.max() < PARALLEL:
        return None
    best = agreement.argmax()
    return int(starts[best]), int(ends[best])


def cosines(vectors: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return each vector's cosine with `other`. It is 0 where either is zero or not finite."""
    other = other.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        ratios = (
            vectors @ other / (np.linalg.norm(vectors.astype(np.float64), axis=-1) * np.linalg.norm(other))
        )
    return np.where(np.isfinite(ratios), ratios, 0)
