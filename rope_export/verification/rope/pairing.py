"""Whether a site pairs the model's channels, and which of the model's pairs each of its own is."""

import numpy as np

from rope_export.core.rope import Rope
from rope_export.detect.rotations.patterns import Pairs, Pattern, pairs_of
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.rope.expectation import STILL

WORDS = {
    "half": "pairs channel i with i + {pairs}",
    "adjacent": "pairs adjacent channels",
    "deinterleave": "pairs adjacent channels",
    "half-per-axis": "pairs channel i with i + {quarter} in each half",
    "irregular": "pairs channels in no usual way",
}


def match_pairs(
    pattern: Pattern, rope: Rope, latent: bool, is_result: bool, returns_tables: bool
) -> tuple[np.ndarray | None, Difference | None]:
    """No pairs if the two cannot be set side by side.

    In attention, only the channels that are read matter. Where the rotation `is_result`, those that are
    written do too.
    """
    layout = rope.layout
    (read, write) = pairs_of(rope.layout)
    read = write if returns_tables else read
    # A latent head's rotated part is its last. And a region may hold the rotated part of a head alone.
    start = pattern.read[0][0] if latent and pattern.read[-1][1] == pattern.head_dim - 1 else 0
    own = tuple((a - start, b - start) for a, b in pattern.read)
    is_whole = pattern.head_dim - start == layout.head_dim
    rotating = {
        pair
        for pair, (a, b) in zip(
            read, zip(rope.schedule.at(1), rope.schedule.at(2**30), strict=True), strict=True
        )
        if a or b or rope.amplitude != 1
    }
    extra = [pair for pair in own if pair not in read]
    if not is_whole and pattern.head_dim - start != layout.width and not latent:
        return None, _difference(
            f"the file's heads have {pattern.head_dim} channels, and the model's {layout.head_dim}"
        )
    if rotating <= set(own) and all(first >= layout.width for first, _ in extra):
        pairs = np.array([read.index(pair) if pair in read else STILL for pair in own])
        if is_result and not extra and len(own) == len(read) and pattern.write != write:
            return pairs, _difference("the file writes the rotated channels in another order than the model")
        return pairs, None
    if len(own) != layout.pairs:
        counts = f"{2 * len(own)} of {layout.head_dim if not is_whole else pattern.head_dim - start} channels"
        return None, _difference(f"the file rotates {counts}, and the model {2 * len(rotating)}")
    if set(np.ravel(own)) != set(np.ravel(read)):
        text = f"the file rotates channels {_extent(pattern.read)}, and the model {_extent(read)}"
    else:
        words = (
            WORDS[each].format(pairs=layout.pairs, quarter=layout.pairs // 2)
            for each in (pattern.pairing, layout.pairing)
        )
        text = "the file {}, and the model {}".format(*words)
    return np.arange(layout.pairs), _difference(
        f"{text}; they first differ at position 1", excusable=not is_result
    )


def _extent(pairs: Pairs) -> str:
    return f"{np.min(pairs)} to {np.max(pairs)}"


def _difference(text: str, excusable: bool = False) -> Difference:
    return Difference(codes.ROPE_PAIRING, text, excusable)
