"""Compares the channels that a file's rotation pairs with those that the model pairs."""

import numpy as np

from rope_export.core.rope import Rope
from rope_export.detect.rotations.patterns import Pairs, Pattern, pairs_of
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.rope.expectation import STILL

PAIRING_WORDS = {
    "half": "pairs channel i with i + {pairs}",
    "adjacent": "pairs adjacent channels",
    "deinterleave": "pairs adjacent channels",
    "half-per-axis": "pairs channel i with i + {quarter} in each half",
    "irregular": "pairs channels in no usual way",
}
# A sequence of this length is past the threshold of any schedule.
VERY_LONG = 2**30


def match_pairs(
    pattern: Pattern, rope: Rope, latent: bool, is_result: bool, returns_tables: bool
) -> tuple[np.ndarray | None, Difference | None]:
    """Return the index of the model's pair behind each of the file's, and any difference in the pairing.

    The indices are None if the two cannot be set side by side.

    Args:
        pattern: The channels that the file's rotation reads and writes.
        rope: The model's RoPE.
        latent: Whether the model has latent attention.
        is_result: Whether the rotated tensor is the file's result. Then the channels that are written
            matter too. In attention, only those that are read do.
        returns_tables: Whether the file returns cos and sin, and rotates nothing itself.
    """
    layout = rope.layout
    model_reads, model_writes = pairs_of(layout)
    model_pairs = model_writes if returns_tables else model_reads

    # A latent head's rotated part is its last. And a region may hold the rotated part of a head alone.
    start = 0
    if latent and pattern.read[-1][1] == pattern.head_dim - 1:
        start = pattern.read[0][0]
    file_pairs = tuple((first - start, second - start) for first, second in pattern.read)
    rotating = _rotating_pairs(rope, model_pairs)
    extra = [pair for pair in file_pairs if pair not in model_pairs]

    if not latent and pattern.head_dim not in (layout.head_dim, layout.width):
        text = f"the file's heads have {pattern.head_dim} channels, and the model's {layout.head_dim}"
        return None, _difference(text)

    if rotating <= set(file_pairs) and all(first >= layout.width for first, _ in extra):
        indices = np.array([model_pairs.index(pair) if pair in model_pairs else STILL for pair in file_pairs])
        has_same_pairs = not extra and len(file_pairs) == len(model_pairs)
        if is_result and has_same_pairs and pattern.write != model_writes:
            return indices, _difference(
                "the file writes the rotated channels in another order than the model"
            )
        return indices, None

    if len(file_pairs) != layout.pairs:
        counts = f"{2 * len(file_pairs)} of {layout.head_dim} channels"
        return None, _difference(f"the file rotates {counts}, and the model {2 * len(rotating)}")

    if set(np.ravel(file_pairs)) != set(np.ravel(model_pairs)):
        text = f"the file rotates channels {_extent(pattern.read)}, and the model {_extent(model_pairs)}"
    else:
        in_file = _describe_pairing(pattern.pairing, layout.pairs)
        in_model = _describe_pairing(layout.pairing, layout.pairs)
        text = f"the file {in_file}, and the model {in_model}"
    difference = _difference(f"{text}; they first differ at position 1", excusable=not is_result)
    return np.arange(layout.pairs), difference


def _rotating_pairs(rope: Rope, pairs: Pairs) -> set[tuple[int, int]]:
    """Return those of the model's pairs that it turns or scales, in a short sequence or a long one."""
    frequencies = zip(pairs, rope.schedule.at(1), rope.schedule.at(VERY_LONG), strict=True)
    return {pair for pair, short, long in frequencies if short or long or rope.amplitude != 1}


def _describe_pairing(pairing: str, pair_count: int) -> str:
    return PAIRING_WORDS[pairing].format(pairs=pair_count, quarter=pair_count // 2)


def _extent(pairs: Pairs) -> str:
    return f"{np.min(pairs)} to {np.max(pairs)}"


def _difference(text: str, excusable: bool = False) -> Difference:
    return Difference(codes.ROPE_PAIRING, text, excusable)
