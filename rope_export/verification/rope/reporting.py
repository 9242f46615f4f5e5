"""Writes the `rope` evidence into a report: its cases, its findings, and the RoPEs that were found."""

from collections.abc import Iterator
from dataclasses import replace

from rope_export.core import codes
from rope_export.core.coverage import Coverage
from rope_export.core.findings import Finding, finding
from rope_export.core.results import CaseResult, FoundRope, Report, Subject
from rope_export.core.sizes import named_layers
from rope_export.detect.angles import KEEP_THEM_WIDE
from rope_export.detect.description import describe
from rope_export.verification.rope.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence, Use

# For each layer, which of q and k.
Sides = dict[int, set[str]]


def report_cases(evidence: RopeEvidence, subject: Subject, report: Report) -> None:
    report.notes += evidence.notes
    reaches = []
    for use in evidence.uses:
        name = f"RoPE of {place_of(use.sides)}" if use.sides else "RoPE"
        faults = [
            each for each in use.differences if not each.excusable and each.code is not codes.ROPE_UNREADABLE
        ]
        if use.comparison is None and (faults or evidence.is_complete):
            reason = faults[0].text if faults else "its tables are inputs"
            report.cases.append(
                CaseResult(subject, f"{name}: pairing", "failed" if faults else "passed", reason=reason)
            )
        for case in use.comparison.cases if use.comparison else ():
            margins = (case.margin,) if case.margin else ()
            report.cases.append(
                CaseResult(subject, f"{name}: {case.label}", case.status, margins, case.reason)
            )
        reaches.append(reach := Coverage(subject.title, "rope"))
        for step in (step for case in use.comparison.cases for step in case.steps) if use.comparison else ():
            reach.include(step)
    if evidence.is_complete:
        report.coverage.append(
            min(reaches, key=lambda each: each.last_position, default=Coverage(subject.title, "rope"))
        )


def rope_findings(evidence: RopeEvidence, outputs_pass: bool) -> Iterator[Finding]:
    """One for all layers that differ in one way. Outputs that pass over the range speak for the file."""
    merged: dict[tuple[str, str], tuple[Difference, Sides]] = {}
    located: list[tuple[Difference, Sides]] = [
        (each, {} if layer is None else {layer: {"q", "k"}}) for layer, each in evidence.layer_differences
    ]
    for use in evidence.uses:
        node = next((each.node for each in use.site.rotations if each in use.rotations), None)
        located += [(replace(each, node=each.node or node), use.sides) for each in use.differences]
    for difference, sides in located:
        # The reasons that a layer cannot be read differ only in the names of its nodes.
        text = "" if difference.code is codes.ROPE_UNREADABLE else difference.text
        _, all_sides = merged.setdefault((difference.code.name, text), (difference, {}))
        for layer, names in sides.items():
            all_sides.setdefault(layer, set()).update(names)
    for difference, sides in merged.values():
        yield _finding(difference, sides, outputs_pass)


def _finding(difference: Difference, sides: Sides, outputs_pass: bool) -> Finding:
    text = (
        f"{place_of(sides)}: {difference.text}."
        if sides
        else f"{difference.text[0].upper()}{difference.text[1:]}."
    )
    found = replace(finding(difference.code, text, difference.node), severity="error")
    if difference.code is codes.FP16_ANGLES:
        return replace(found, remedy=KEEP_THEM_WIDE)
    if difference.code is codes.ROPE_PAIRING and not difference.excusable:
        return replace(found, remedy=f"Check that this is the file's own model. {codes.MEND_IT}")
    if outputs_pass and difference.excusable:
        remedy = "None is needed: the outputs are the model's, so the weights make up for it."
        return replace(found, severity="warning", remedy=remedy)
    if outputs_pass and difference.code in (codes.ROPE_UNREADABLE, codes.UNTESTED_RANGE):
        return replace(found, severity="warning", remedy="None is needed: the outputs stood in for it.")
    return found


def place_of(sides: Sides) -> str:
    if not sides:
        return ""
    names = set[str]().union(*sides.values())
    return f"{names.pop()} of {named_layers(sides)}" if len(names) == 1 else named_layers(sides)


def found_ropes(evidence: RopeEvidence) -> Iterator[FoundRope]:
    for site in evidence.found.sites:
        uses = [use for use in evidence.uses if use.site is site and use.comparison]
        yield (
            _beside_model(evidence, max(uses, key=lambda use: len(use.differences)))
            if uses
            else describe(evidence.found, site)
        )


def _beside_model(evidence: RopeEvidence, use: Use) -> FoundRope:
    assert use.comparison is not None
    comparison = use.comparison
    described = describe(evidence.found, use.site, comparison.range.swept)
    layers = {layer for each in evidence.uses if each.site is use.site for layer in each.sides}
    frequencies = (comparison.expected.frequencies(1) * comparison.expected.signs).tolist()
    return replace(
        described, layers=sorted(layers), model_frequencies=frequencies, profile=comparison.profile
    )
