"""A sequence of tokens, cut into the steps that a file can take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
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
        """As far as the file's fixed axes allow. A file with a fixed number of tokens stays within `room`."""
        counts, skipped = _allowed(list(self.counts), signature, room)
        # GroupQueryAttention takes several tokens after a past only at a batch of 1.
        alone = signature.attends_by_length and max(counts[1:], default=1) > 1
        size = signature.fitted(Size(counts[0], batch=1 if alone else self.batch))
        total = sum(counts)
        positions = self._positions(size.batch, total)
        mask = self._mask(size.batch, counts[0] if counts[0] > 1 else total - 1, total)
        return tuple(
            Step(
                replace(size, tokens=end - start),
                None if positions is None else positions[..., start:end],
                start,
                None if mask is None else mask[:, :end],
                skipped=index in skipped,
            )
            for index, (start, end) in enumerate(
                zip(accumulate([0, *counts]), accumulate(counts), strict=False)
            )
        )

    def label(self, steps: Sequence[Step]) -> str:
        """Such as "5 tokens, then 3 x 1 + 4 cached, batch 2". Steps in brackets are skipped."""

        def bracketed(text: str, skipped: bool) -> str:
            return f"({text})" if skipped else text

        later = []
        for (tokens, skipped), run in groupby(steps[1:], lambda step: (step.size.tokens, step.skipped)):
            times = len(list(run))
            later.append(bracketed(f"{times} x {tokens}" if times > 1 else str(tokens), skipped))
        details = [
            bracketed(counted(steps[0].size.tokens, "token"), steps[0].skipped),
            later and f"then {' + '.join(later)} cached",
            steps[0].size.batch > 1 and f"batch {steps[0].size.batch}",
            self.padding and f"padded on the {self.padding}",
            self.spacing,
            self.end and f"up to position {self.end - 1}",
        ]
        return ", ".join(str(detail) for detail in details if detail)

    def _positions(self, batch: int, tokens: int) -> Positions | None:
        if self.end is None:
            return uneven_positions(batch, tokens) if self.spacing else None
        run = np.arange(self.end - tokens, self.end)
        if self.spacing:
            # Adjacent positions hide any shift of them all, so these come in pairs from 0 to the end.
            seconds = np.geomspace(1, self.end - 1, max(math.ceil(tokens / 2), 2)).round().astype(np.int64)
            run = np.stack([seconds - 1, seconds], -1).ravel()
            run = np.concatenate([run[:1], run[len(run) - tokens + 1 :]])
        # The other rows and axes stay below the first, which decides the length.
        return np.maximum(run - np.indices((3, batch, 1)).sum(axis=0), 0)

    def _mask(self, batch: int, prompt: int, total: int) -> np.ndarray | None:
        """Each row has another amount of padding, and the last of several has none."""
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
    return [min(MAX_CHUNK, tokens - start) for start in range(0, tokens, MAX_CHUNK)]


def uneven_positions(batch: int, tokens: int) -> Positions:
    """RoPE hides a shift of a whole row or axis. Uneven steps show a graph that mixes those up."""
    return np.random.default_rng(tokens).integers(1, MAX_GAP + 1, (3, batch, tokens)).cumsum(-1) - 1


def _allowed(counts: list[int], signature: Signature, room: float) -> tuple[list[int], range]:
    """In steps of the file's own number of tokens, and the indices of those that it skips."""
    each = signature.fixed("tokens")
    if not signature.decodes:
        return [each or counts[0]], range(0)
    if signature.needs_full_past:
        return [signature.fixed("past") or 1, each or counts[-1]], range(1)
    # No step may write over keys that its own first tokens still need.
    if each is None and signature.recycles_cache and sum(counts) > (signature.fixed("past") or 0):
        each = 1
    if each is None:
        return counts, range(0)
    steps = max(int(min(math.ceil(sum(counts) / each) * each, room)) // each, 1)
    # A state or a buffer in the file's own form cannot come from the reference.
    has_own_state = any(info.shape and "past" not in info.axes for info in signature.having(Role.PAST))
    if steps <= (MAX_UNSKIPPED_STEPS if has_own_state else MAX_STEPS):
        return [each] * steps, range(0)
    middle = chunks((steps - FIRST_STEPS - LAST_STEPS) * each)
    return [each] * FIRST_STEPS + middle + [each] * LAST_STEPS, range(FIRST_STEPS, FIRST_STEPS + len(middle))
