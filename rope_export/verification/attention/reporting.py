"""Turns the results of the layers into outcomes and cases."""

from collections.abc import Iterator
from dataclasses import replace

from rope_export.core.sizes import counted, named_layers
from rope_export.verdict import codes
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import (
    ATTENTION,
    OTHER_ATTENTION,
    ROPE,
    Claim,
    Failed,
    Gap,
    Outcome,
    Passed,
    Unknown,
)
from rope_export.verdict.results import CaseResult, Subject
from rope_export.verification.attention.evidence import AttentionEvidence
from rope_export.verification.attention.results import LayerResult
from rope_export.verification.attention.settling import explained_by_rope
from rope_export.verification.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence

GAP_REASONS = {codes.UNTESTED_RANGE: "not at every boundary"}
WITH_A_CONFIG = "Compare with the model's config.json, since a spec file does not say what else a layer does."
EXPORT_AGAIN = "Export it again from code that computes this layer as transformers does."
SAY_WHERE = (
    "Run it where there is more memory. If you never go so far, say where you stop with --max-position."
)
# By code and text: the first such difference, and the layers that have it.
MergedDifferences = dict[tuple[str, str], tuple[Difference, list[int]]]


def attention_observations(
    attention: AttentionEvidence, rope: RopeEvidence, subject: Subject
) -> Observations:
    """Return the outcomes and cases of all the layers. With no model, they count for the claim `rope`."""
    claim = ATTENTION if attention.has_model and not attention.bare else ROPE
    observed = Observations(cases=list(_cases(attention, subject)))
    coverage = _least_coverage(attention, subject) if claim == ATTENTION else None

    merged: MergedDifferences = {}
    for index, result in _numbered_results(attention):
        faults = rope.faults_in(index)
        unexplained = [
            difference for difference in result.differences if not explained_by_rope(difference, faults)
        ]
        if len(unexplained) < len(result.differences) and claim == ATTENTION:
            observed.outcomes.append(Unknown(claim, "its RoPE differs", gap=Gap.ROPE_DIFFERS))
        elif (
            unexplained and not result.has_scores and all(difference.excusable for difference in unexplained)
        ):
            reason = "the scores were not compared past their first difference"
            observed.outcomes.append(Unknown(claim, reason))

        gaps = [] if result.takes_tables else result.gaps
        for difference in [*unexplained, *gaps]:
            _merge(merged, difference, index, attention)

    for difference, layers in merged.values():
        observed.outcomes.append(_outcome(claim, difference, layers, coverage))
    observed.outcomes += _unproven(attention, rope, claim)

    has_gap = any(
        isinstance(outcome, Unknown) and outcome.claim == ATTENTION for outcome in observed.outcomes
    )
    if claim == ATTENTION and attention.layers and not has_gap:
        observed.outcomes.append(Passed(ATTENTION, coverage))
    return observed


def _least_coverage(attention: AttentionEvidence, subject: Subject) -> Coverage | None:
    """Return the coverage of the layer that was run least far."""
    distinct_results = dict.fromkeys(attention.results)
    coverages = [Coverage.of(subject.title, "attention", result.steps) for result in distinct_results]
    return min(coverages, key=lambda coverage: coverage.last_position, default=None)


def _numbered_results(attention: AttentionEvidence) -> list[tuple[int | None, LayerResult]]:
    """Return each result with its layer's index, which is None for a RoPE alone."""
    if attention.layers:
        return [(index, result) for index, result in attention.layers.items()]
    return [(None, result) for result in attention.results]


def _merge(
    merged: MergedDifferences, difference: Difference, index: int | None, attention: AttentionEvidence
) -> None:
    """Add the layer to those that have this difference."""
    # The reasons that a layer cannot be run differ only in the names of its nodes.
    text = "" if difference.code is codes.ATTENTION_UNREADABLE else difference.text
    key = difference.code.name, text
    if key not in merged:
        attention_node = attention.cuts[index][0].attentions[0].node if index in attention.cuts else None
        merged[key] = replace(difference, node=difference.node or attention_node), []
    _, layers = merged[key]
    if index is not None:
        layers.append(index)


def _outcome(claim: Claim, difference: Difference, layers: list[int], coverage: Coverage | None) -> Outcome:
    layer_finding = _finding(claim, difference, layers)
    if difference.is_gap:
        return Unknown(claim, GAP_REASONS.get(difference.code, "a layer could not be run"), layer_finding)
    return Failed(claim, layer_finding, coverage, difference.excusable)


def _finding(claim: Claim, difference: Difference, layers: list[int]) -> Finding:
    text = difference.text
    text = f"{named_layers(layers)}: {text}." if layers else f"{text[0].upper()}{text[1:]}."

    code = difference.code
    remedy = None
    if code is codes.UNTESTED_RANGE:
        remedy = SAY_WHERE
    elif claim == ROPE and layers:
        remedy = WITH_A_CONFIG
    elif not (difference.is_gap or difference.setting or code is codes.ROPE_PAIRING):
        remedy = EXPORT_AGAIN

    if claim == ROPE and code is codes.ATTENTION_UNREADABLE:
        code = codes.ROPE_UNREADABLE
    return finding(code, text, difference.node, remedy)


def _unproven(attention: AttentionEvidence, rope: RopeEvidence, claim: Claim) -> Iterator[Unknown]:
    """Yield what was left out for a reason that is no fault of the analysis."""
    detection = rope.found
    returns_rope = detection.outputs or any(not site.rotations for site in detection.sites)
    if attention.has_model and not detection.attentions and returns_rope:
        yield Unknown(ATTENTION, "the file is a RoPE alone", gap=Gap.ROPE_ALONE)
    elif attention.has_model and not attention.layers:
        yield Unknown(ATTENTION, "its layers were not found")
    if any(result.takes_tables for result in attention.results):
        yield Unknown(claim, "its tables are inputs of an unknown form", gap=Gap.TABLES_ARE_INPUTS)

    other_layers = len(detection.cross_attentions) + sum(layer.is_extra for layer in rope.layers.values())
    if other_layers and attention.has_model:
        reason = f"{counted(other_layers, 'layer')} of cross-attention or pooling"
        yield Unknown(OTHER_ATTENTION, reason, gap=Gap.NO_SELF_ATTENTION)


def _cases(attention: AttentionEvidence, subject: Subject) -> Iterator[CaseResult]:
    """Yield the cases of each result once, named after all the layers that share it."""
    layers: dict[LayerResult, list[int]] = {result: [] for result in attention.results}
    for index, result in attention.layers.items():
        layers[result].append(index)
    for result, indices in layers.items():
        name = f"Attention of {named_layers(indices)}" if indices else "RoPE alone"
        for case in result.cases:
            yield case.result(subject, name)
