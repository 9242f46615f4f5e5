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


def attention_observations(
    attention: AttentionEvidence, rope: RopeEvidence, subject: Subject
) -> Observations:
    """With no model, what the probes show counts for `rope`."""
    claim = ATTENTION if attention.has_model and not attention.bare else ROPE
    observed = Observations(cases=list(_cases(attention, subject)))
    coverages = (
        Coverage.of(subject.title, "attention", fromkey.steps) for fromkey in dict.fromkeys(attention.results)
    )
    coverage = (
        min(coverages, key=lambda each: each.last_position, default=None) if claim == ATTENTION else None
    )
    merged: dict[tuple[str, str], tuple[Difference, list[int]]] = {}
    for index, result in attention.layers.items() or [(None, each) for each in attention.results]:
        faults = rope.faults_in(index)
        own = [difference for difference in result.differences if not explained_by_rope(difference, faults)]
        if len(own) < len(result.differences) and claim == ATTENTION:
            observed.outcomes.append(Unknown(claim, "its RoPE differs", gap=Gap.ROPE_DIFFERS))
        elif own and not result.has_scores and all(difference.excusable for difference in own):
            observed.outcomes.append(
                Unknown(claim, "the scores were not compared past their first difference")
            )
        for each in [*own, *([] if result.takes_tables else result.gaps)]:
            # The reasons that a layer cannot be run differ only in the names of its nodes.
            text = "" if each.code is codes.ATTENTION_UNREADABLE else each.text
            node = attention.cuts[index][0].attentions[0].node if index in attention.cuts else None
            _, layers = merged.setdefault((each.code.name, text), (replace(each, node=each.node or node), []))
            if index is not None:
                layers.append(index)
    observed.outcomes += [_outcome(claim, *each, coverage) for each in merged.values()]
    observed.outcomes += _unproven(attention, rope, claim)
    has_gap = any(
        isinstance(outcome, Unknown) and outcome.claim == ATTENTION for outcome in observed.outcomes
    )
    if claim == ATTENTION and attention.layers and not has_gap:
        observed.outcomes.append(Passed(ATTENTION, coverage))
    return observed


def _outcome(claim: Claim, difference: Difference, layers: list[int], coverage: Coverage | None) -> Outcome:
    found = _finding(claim, difference, layers)
    if difference.is_gap:
        return Unknown(claim, GAP_REASONS.get(difference.code, "a layer could not be run"), found)
    return Failed(claim, found, coverage, difference.excusable)


def _finding(claim: Claim, difference: Difference, layers: list[int]) -> Finding:
    text = difference.text
    code = difference.code
    remedy = None
    text = f"{named_layers(layers)}: {text}." if layers else f"{text[0].upper()}{text[1:]}."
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
    found = rope.found
    if (
        attention.has_model
        and not found.attentions
        and (found.outputs or any(not site.rotations for site in found.sites))
    ):
        yield Unknown(ATTENTION, "the file is a RoPE alone", gap=Gap.ROPE_ALONE)
    elif attention.has_model and not attention.layers:
        yield Unknown(ATTENTION, "its layers were not found")
    if any(result.takes_tables for result in attention.results):
        yield Unknown(claim, "its tables are inputs of an unknown form", gap=Gap.TABLES_ARE_INPUTS)
    others = len(found.cross_attentions) + sum(layer.is_extra for layer in rope.layers.values())
    if others and attention.has_model:
        reason = f"{counted(others, 'layer')} of cross-attention or pooling"
        yield Unknown(OTHER_ATTENTION, reason, gap=Gap.NO_SELF_ATTENTION)


def _cases(attention: AttentionEvidence, subject: Subject) -> Iterator[CaseResult]:
    layers: dict[LayerResult, list[int]] = {each: [] for each in attention.results}
    for index, result in attention.layers.items():
        layers[result].append(index)
    for result, indices in layers.items():
        name = f"Attention of {named_layers(indices)}" if indices else "RoPE alone"
        for case in result.cases:
            yield case.result(subject, name)
