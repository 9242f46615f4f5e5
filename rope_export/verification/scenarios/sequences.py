"""A sequence of tokens, cut into the steps that a file can take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Literal

import numpy as np

from rope_export.core.scenarios import Positions, Step
from rope_export.core.sizes import Size, counted
from rope_export.onnx_files.interface.signature import Role, Signature

# A decoder takes a longer prompt in chunks, to bound the memory.
MAX_CHUNK = 2048
# A decoder that takes few tokens a step gets the middle of a longer sequence as the reference's cache.
MAX_STEPS = 16
FIRST_STEPS = 2
LAST_STEPS = 6
MAX_UNSKIPPED_STEPS = 512
MAX_GAP = 3


@dataclass(frozen=True)
class TokenSequence:
    # The tokens of each step.
    counts: Sequence[int]
    batch: int = 1
    padding: Literal["left", "right", "inside", None] = None
    spacing: Literal["uneven positions", "near and far positions", None] = None
    # One more than the last token's position, if that is not its index.
    end: int | None = None

    def steps(self, signature: Signature, room: float) -> tuple[Step, ...]:
        """Return the steps, as near to `counts` as the file's fixed axes allow.

        A file with a fixed number of tokens a step gets at most `room` tokens in all.
        """
        counts, skipped = _allowed_counts(list(self.counts), signature, room)
        # GroupQueryAttention takes several tokens after a past only at a batch of 1.
        needs_one_row = signature.attends_by_length and max(counts[1:], default=1) > 1
        size = signature.fitted(Size(counts[0], batch=1 if needs_one_row else self.batch))
        total = sum(counts)
        prompt = counts[0] if counts[0] > 1 else total - 1
        positions = self._positions(size.batch, total)
        mask = self._mask(size.batch, prompt, total)

        steps = []
        for index, (start, end) in enumerate(pairwise(accumulate([0, *counts]))):
            step = Step(
                size.with_tokens(end - start),
                positions=None if positions is None else positions[..., start:end],
                past=start,
                mask=None if mask is None else mask[:, :end],
                skipped=index in skipped,
            )
            steps.append(step)
        return tuple(steps)

    def label(self, steps: Sequence[Step]) -> str:
        """Return a text such as "5 tokens, then 3 x 1 + 4 cached, batch 2". Steps in brackets are skipped."""

        def bracketed(text: str, skipped: bool) -> str:
            return f"({text})" if skipped else text

        later = []
        for (tokens, skipped), run in groupby(steps[1:], lambda step: (step.size.tokens, step.skipped)):
            times = len(list(run))
            later.append(bracketed(f"{times} x {tokens}" if times > 1 else str(tokens), skipped))

        first = steps[0]
        details = [bracketed(counted(first.size.tokens, "token"), first.skipped)]
        if later:
            details.append(f"then {' + '.join(later)} cached")
        if first.size.batch > 1:
            details.append(f"batch {first.size.batch}")
        if self.padding:
            details.append(f"padded on the {self.padding}")
        if self.spacing:
            details.append(self.spacing)
        if self.end:
            details.append(f"up to position {self.end - 1}")
        return ", ".join(details)

    def _positions(self, batch: int, tokens: int) -> Positions | None:
        """Return `[3, batch, tokens]`, or None if the positions are the tokens' indices."""
        if self.end is None:
            return uneven_positions(batch, tokens) if self.spacing else None
        run = np.arange(self.end - tokens, self.end)
        if self.spacing:
            # Adjacent positions hide any shift of them all, so these come in pairs from 0 to the end.
            pair_count = max(math.ceil(tokens / 2), 2)
            pair_ends = np.geomspace(1, self.end - 1, pair_count).round().astype(np.int64)
            run = np.stack([pair_ends - 1, pair_ends], -1).ravel()
            run = np.concatenate([run[:1], run[len(run) - tokens + 1 :]])
        # The other rows and axes stay below the first, which decides the length.
        return np.maximum(run - np.indices((3, batch, 1)).sum(axis=0), 0)

    def _mask(self, batch: int, prompt: int, total: int) -> np.ndarray | None:
        """Return a mask in which each row has another amount of padding, and the last of several has none."""
        if self.padding is None:
            return None
        amounts = np.minimum(prompt // 3 + np.arange(batch) + 1, prompt - 1)
        if batch > 1:
            amounts[-1] = 0
        mask = np.arange(total) >= amounts[:, None]
        if self.padding == "inside":
            return np.roll(mask, 1, axis=1) if prompt > 2 else mask
        return mask[:, ::-1] if self.padding == "right" else mask


def chunks(tokens: int) -> list[int]:
    """Return the tokens of each step of a long prompt."""
    return [min(MAX_CHUNK, tokens - start) for start in range(0, tokens, MAX_CHUNK)]


def uneven_positions(batch: int, tokens: int) -> Positions:
    """Return `[3, batch, tokens]` of positions that rise by random gaps.

    RoPE hides a shift of a whole row or axis. Uneven steps show a graph that mixes those up.
    """
    return np.random.default_rng(tokens).integers(1, MAX_GAP + 1, (3, batch, tokens)).cumsum(-1) - 1


def _allowed_counts(counts: list[int], signature: Signature, room: float) -> tuple[list[int], range]:
    """Return the tokens of each step as the file takes them, and the indices of the steps that it skips."""
    none_skipped = range(0)
    step_tokens = signature.fixed("tokens")
    if not signature.decodes:
        return [step_tokens or counts[0]], none_skipped
    if signature.needs_full_past:
        # The first step only fills the past, so it is skipped.
        return [signature.fixed("past") or 1, step_tokens or counts[-1]], range(1)

    # No step may write over keys that its own first tokens still need.
    if step_tokens is None and signature.recycles_cache and sum(counts) > (signature.fixed("past") or 0):
        step_tokens = 1
    if step_tokens is None:
        return counts, none_skipped

    rounded_up = math.ceil(sum(counts) / step_tokens) * step_tokens
    step_count = max(int(min(rounded_up, room)) // step_tokens, 1)
    # A state or a buffer in the file's own form cannot come from the reference.
    has_own_state = any(info.shape and "past" not in info.axes for info in signature.having(Role.PAST))
    if step_count <= (MAX_UNSKIPPED_STEPS if has_own_state else MAX_STEPS):
        return [step_tokens] * step_count, none_skipped

    middle = chunks((step_count - FIRST_STEPS - LAST_STEPS) * step_tokens)
    skipped = range(FIRST_STEPS, FIRST_STEPS + len(middle))
    return [step_tokens] * FIRST_STEPS + middle + [step_tokens] * LAST_STEPS, skipped
