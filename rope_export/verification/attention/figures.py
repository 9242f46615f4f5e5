"""Gathers what the HTML report draws of a file's attention layers."""

from dataclasses import replace

from rope_export.verdict.figures import LayerErrors, MaskPair, octave_of
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import Subject
from rope_export.verification.attention.evidence import AttentionEvidence
from rope_export.verification.rope.evidence import RopeEvidence

# The same layer is seldom wrong in more ways.
MOST_MASKS = 3


def layer_figures(attention: AttentionEvidence, rope: RopeEvidence, subject: Subject) -> Observations:
    observed = Observations()
    is_text = not any(use.variant.rope.two_dimensional for use in rope.uses)
    shares = _shares(attention, rope) if is_text else {}
    if any(shares.values()):
        observed.layer_errors.append(LayerErrors(subject.title, shares))

    alike: dict[tuple[str, bytes, bytes], tuple[MaskPair, list[int]]] = {}
    for layer, result in attention.layers.items():
        if pair := result.masks:
            _, layers = alike.setdefault(
                (pair.case, pair.in_file.tobytes(), pair.in_model.tobytes()), (pair, [])
            )
            layers.append(layer)
    for pair, layers in list(alike.values())[:MOST_MASKS]:
        observed.masks.append(replace(pair, subject=subject.title, layers=tuple(layers)))
    return observed


def _shares(attention: AttentionEvidence, rope: RopeEvidence) -> dict[int, dict[int, float]]:
    """Return for each layer and octave the worse of its tables and of its result."""
    shares = {layer: dict(result.shares) for layer, result in attention.layers.items()}
    for use in rope.uses:
        for point in use.comparison.profile if use.comparison else ():
            octave = octave_of(point.position)
            # NaN fails the comparison, and so counts as past the budget.
            share = point.error / point.budget if 0 < point.budget >= point.error else float("inf")
            for layer in use.sides:
                own = shares.setdefault(layer, {})
                own[octave] = max(own.get(octave, 0), share)
    return shares
