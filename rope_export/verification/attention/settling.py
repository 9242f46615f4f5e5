"""Where reading a file and running it disagree, running decides. Reading then only names the cause.

Reading gives three kinds of difference. A fault that the sweep measured in a table always stands. A
suspicion, such as "k is not rotated", is dropped if the layer's scores were right. A gap, such as a rotation
that was not recognised, is dropped if the layer was also run at every position.
"""

from collections.abc import Iterable
from dataclasses import replace

from rope_export.verdict import codes
from rope_export.verification.attention.evidence import AttentionEvidence
from rope_export.verification.attention.results import LayerResult
from rope_export.verification.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence, Use


def settled(rope: RopeEvidence, attention: AttentionEvidence) -> RopeEvidence:
    """Return the evidence on the RoPE without the doubts and suspicions that running has cleared."""

    def results_of(layers: Iterable[int]) -> list[LayerResult]:
        """Return the results of these layers, or all the results if none of them has one."""
        return [attention.layers[index] for index in layers if index in attention.layers] or attention.results

    def stands(layer: int | None, difference: Difference) -> bool:
        if layer is not None:
            return not _is_cleared(difference, results_of([layer]))
        return not (difference.is_gap and _is_cleared(difference, attention.results))

    uses = [_settled_use(use, results_of(use.sides)) for use in rope.uses]
    results = attention.results
    has_run = bool(results) and all(result.has_scores and result.has_all_positions for result in results)
    differences = [
        (layer, difference) for layer, difference in rope.layer_differences if stands(layer, difference)
    ]
    return replace(
        rope, uses=[use for use in uses if use], layer_differences=differences, is_shown_by_running=has_run
    )


def _is_cleared(difference: Difference, results: list[LayerResult]) -> bool:
    """Tell whether running these layers has shown that a gap or a suspicion is no fault."""
    if not results or not all(result.has_scores for result in results):
        return False
    if difference.is_gap:
        return all(result.has_all_positions for result in results)
    if difference.code is codes.ROPE_AMPLITUDE and not all(result.has_scale for result in results):
        return False
    # Scores that agree only once the channels are reordered or scaled do not clear the file.
    needed_help = any(measured.excusable for result in results for measured in result.differences)
    return not (difference.excusable and needed_help)


def _settled_use(use: Use, results: list[LayerResult]) -> Use | None:
    """Return the use without what running has cleared.

    Return None for a use that was misread, and whose layers were then run at every position.
    """
    if use.is_judged:
        use.differences = [
            difference
            for difference in use.differences
            if not (difference.excusable and _is_cleared(difference, results))
        ]
        return use
    is_right = all(_is_cleared(difference, results) for difference in use.differences)
    if is_right and all(result.has_all_positions for result in results):
        return None
    if is_right and not any(difference.is_gap for difference in use.differences):
        text = "its rotation was not recognised, and could not be run at every position"
        return replace(use, comparison=None, differences=[Difference(codes.ROPE_UNREADABLE, text)])
    return use


def explained_by_rope(difference: Difference, faults: list[Difference]) -> bool:
    """Tell whether a difference in a layer's result says no more than these faults in its RoPE do."""
    fault_codes = {fault.code for fault in faults}
    if difference.code is codes.RUN_FAILED:
        return codes.ROPE_RANGE in fault_codes
    # No RoPE can change a result that does not depend on the scores.
    if difference.is_beside_scores:
        return False
    if difference.setting:
        return difference.setting.name == "scale" and codes.ROPE_AMPLITUDE in fault_codes
    if any(not fault.excusable for fault in faults):
        return True
    # The weights may yet excuse these faults, so they must not hide a difference that weights cannot excuse.
    return bool(faults) and difference.excusable
