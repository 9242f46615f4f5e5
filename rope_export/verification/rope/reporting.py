"""Turns the `rope` evidence into outcomes, cases and the RoPEs that a report lists."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from rope_export.core.sizes import named_layers
from rope_export.detect.description import describe
from rope_export.detect.tables.angles import KEEP_THEM_WIDE
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import ALL_LAYERS, ROPE, Failed, Gap, Passed, Unknown
from rope_export.verdict.results import CaseResult, FoundRope, Subject
from rope_export.verification.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence, Use

# For each layer, which of q and k.
Sides = dict[int, set[str]]
TABLES_ARE_INPUTS = "The file takes its cos and sin as inputs, so only the pairing of its RoPE was judged."
GAP_REASONS = {
    codes.ROPE_UNREADABLE: "it could not be read",
    codes.UNTESTED_RANGE: "not over the whole range",
}
WEIGHTS_UNSEEN = (
    "The file's weights may have been reordered or scaled to suit, and a config cannot show that. Name the "
    "model's folder with its weights; or pass --same-weights to mend it, or --ignore {code} to keep it."
)
OTHER_MODEL = "Check that this is the file's own model, and that the export kept every layer."


def rope_observations(
    evidence: RopeEvidence, subject: Subject, unmended: Collection[Code] = ()
) -> Observations:
    """`unmended` are the differences that `fix` left, since only the weights could settle them."""
    observed = Observations(cases=list(_cases(evidence, subject)), notes=list(evidence.notes))
    coverage = _coverage(evidence, subject)
    for difference, sides in _merged(evidence):
        found = _finding(difference, sides, unmended)
        if difference.is_gap:
            observed.outcomes.append(Unknown(ROPE, GAP_REASONS[difference.code], found))
        else:
            observed.outcomes.append(Failed(ROPE, found, coverage, difference.excusable))
    if any(use.tables_are_inputs for use in evidence.uses):
        reason = "cos and sin are inputs, so only the pairing was"
        observed.outcomes.append(Unknown(ROPE, reason, gap=Gap.TABLES_ARE_INPUTS))
        observed.notes.append(TABLES_ARE_INPUTS)
    if any(not use.is_finished and not use.tables_are_inputs for use in evidence.uses):
        # The excuse for one site's tables being inputs must not cover another site that was left unfinished.
        if any(use.tables_are_inputs for use in evidence.uses):
            observed.outcomes.append(Unknown(ROPE, "the comparison stopped at a fault"))
    elif evidence.uses or evidence.is_shown_by_running:
        observed.outcomes.append(Passed(ROPE, coverage))
    if evidence.part:
        observed.notes.append(f"The file is one part of the model. It was taken for {evidence.part}.")
        observed.outcomes.append(Unknown(ALL_LAYERS, f"the file is {evidence.part}", gap=Gap.PART_OF_A_MODEL))
    if evidence.miscount:
        found = finding(codes.ROPE_LAYERS, _sentence(evidence.miscount), remedy=OTHER_MODEL)
        observed.outcomes.append(Failed(ALL_LAYERS, found))
    return observed


def _cases(evidence: RopeEvidence, subject: Subject) -> Iterator[CaseResult]:
    for use in evidence.uses:
        name = f"RoPE of {place_of(use.sides)}" if use.sides else "RoPE"
        faults = [
            difference for difference in use.differences if not difference.excusable and not difference.is_gap
        ]
        if use.comparison:
            for case in use.comparison.cases:
                yield case.result(subject, name)
        elif faults:
            yield CaseResult(subject, f"{name}: pairing", "failed", reason=faults[0].text)
        elif use.tables_are_inputs:
            yield CaseResult(subject, f"{name}: pairing", "passed", reason="its tables are inputs")


def _coverage(evidence: RopeEvidence, subject: Subject) -> Coverage:
    """Return that of the site that was compared least far."""
    reaches = []
    for use in evidence.uses:
        cases = use.comparison.cases if use.comparison else []
        reaches.append(Coverage.of(subject.title, "rope", (step for case in cases for step in case.steps)))
    by_running = Coverage(subject.title, "rope")
    if evidence.is_shown_by_running and evidence.found.evaluator.feeder.signature.two_dimensional:
        by_running.max_height = by_running.max_width = evidence.count
    elif evidence.is_shown_by_running:
        by_running.max_position = evidence.count - 1
    return min(reaches, key=lambda each: each.last_position, default=by_running)


def _merged(evidence: RopeEvidence) -> list[tuple[Difference, Sides]]:
    """Join the layers that differ in one way."""
    merged: dict[tuple[str, str], tuple[Difference, Sides]] = {}
    located: list[tuple[Difference, Sides]] = [
        (each, {} if layer is None else {layer: {"q", "k"}}) for layer, each in evidence.layer_differences
    ]
    for use in evidence.uses:
        node = next((rotation.node for rotation in use.site.rotations if rotation in use.rotations), None)
        located += [(replace(each, node=each.node or node), use.sides) for each in use.differences]
    for difference, sides in located:
        # The reasons that a layer cannot be read differ only in the names of its nodes.
        text = "" if difference.code is codes.ROPE_UNREADABLE else difference.text
        _, all_sides = merged.setdefault((difference.code.name, text), (difference, {}))
        for layer, names in sides.items():
            all_sides.setdefault(layer, set()).update(names)
    return list(merged.values())


def _finding(difference: Difference, sides: Sides, unmended: Collection[Code]) -> Finding:
    text = f"{place_of(sides)}: {difference.text}." if sides else _sentence(difference.text)
    remedy = None
    if difference.code in unmended:
        remedy = WEIGHTS_UNSEEN.format(code=difference.code.name)
    elif difference.code is codes.FP16_ANGLES:
        remedy = KEEP_THEM_WIDE
    elif difference.code is codes.ROPE_PAIRING and not difference.excusable:
        remedy = f"Check that this is the file's own model. {codes.MEND_IT}"
    return finding(difference.code, text, difference.node, remedy)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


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
