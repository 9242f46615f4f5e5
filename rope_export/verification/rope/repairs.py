"""From the differences that were found to the repairs that mend them."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from rope_export.core.rope import Rope
from rope_export.core.schedules import Fixed, Switched, frozen
from rope_export.core.sizes import named_layers
from rope_export.detect.description import describe
from rope_export.detect.tables.quantizers import angle_nodes, joins_8_bit_lookups
from rope_export.detect.tables.sampling import Sampler
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.rewrite.rotations.mending import Repair
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verification.differences import Difference
from rope_export.verification.file_range import SweepRange
from rope_export.verification.rope.evidence import RopeEvidence, Use
from rope_export.verification.rope.reporting import place_of


def repairs_for(evidence: RopeEvidence, max_position: int | None, kept: Collection[Code]) -> Iterator[Repair]:
    """`kept` are differences that the file's weights make up for."""
    found = evidence.found
    signature = evidence.found.evaluator.feeder.signature
    for use in evidence.uses:
        faults = [
            difference
            for difference in use.differences
            if not difference.is_gap and not (difference.excusable and difference.code in kept)
        ]
        if not use.differences and joins_8_bit_lookups(use.site.tables):
            faults = [Difference(codes.ROPE_FREQUENCIES, "its lookup tables were rounded to 8 bits")]
        if not faults or not use.rotations:
            continue
        wrong = {difference.code for difference in faults}
        rope = _as_it_should_be(use, kept)
        is_only_paired_otherwise = (
            wrong == {codes.ROPE_PAIRING} and use.comparison is not None and use.comparison.is_plain
        )
        yield Repair(
            place_of(use.sides) or "the file",
            faults[0].text.partition("; they first differ")[0],
            [rotation for rotation in use.site.rotations if rotation in use.rotations],
            rope,
            SweepRange.of(use.variant, signature, max_position).swept,
            obstacle=_obstacle(Sampler(found.evaluator, use.site, found.probes)),
            keeps_tables=is_only_paired_otherwise,
            keeps_positions=codes.ROPE_POSITIONS not in wrong
            and not (use.comparison and use.comparison.expected.shift),
        )
    if evidence.layers:
        for attention in found.attentions:
            layer = evidence.layers[attention.layer]
            rotations = attention.q.rotations | attention.k.rotations
            where = named_layers([layer.index])
            if not evidence.faults_in(layer.index):
                continue
            if rotations and not layer.variants:
                yield Repair(where, "it rotated where the model does not", list(rotations), None)
            elif len(layer.variants) == 1 and not (attention.q.doubt or attention.k.doubt):
                [variant] = layer.variants
                repair = Repair(
                    where,
                    "it did not rotate",
                    [],
                    variant.rope,
                    SweepRange.of(variant, signature, max_position).swept,
                )
                sides = ((attention.q, attention.queries), (attention.k, attention.keys))
                if not rotations and operator(attention.node) == GROUP_QUERY_ATTENTION:
                    yield replace(repair, attentions=[attention.node])
                elif operands := [value for history, own in sides if not history.rotations for value in own]:
                    yield replace(repair, operands=operands)


def lookups_for(evidence: RopeEvidence, max_position: int | None) -> Iterator[Repair]:
    """For a longrope that is right, and that computes its angles. Fixed frequencies need no comparison."""
    signature = evidence.found.evaluator.feeder.signature
    for use in evidence.uses:
        is_right = use.comparison is not None and use.comparison.is_plain and not use.differences
        if is_right and isinstance(use.variant.rope.schedule, Switched) and angle_nodes(use.site.tables):
            rotations = [rotation for rotation in use.site.rotations if rotation in use.rotations]
            count = SweepRange.of(use.variant, signature, max_position).swept
            yield Repair(place_of(use.sides) or "the file", "", rotations, _as_it_should_be(use, ()), count)


def weights_may_explain(evidence: RopeEvidence) -> set[Code]:
    """A file that drops the model's scaling altogether has not moved the amplitude elsewhere."""
    found = set[Code]()
    for use in evidence.uses:
        own = {difference.code for difference in use.differences if difference.excusable}
        wrong = {difference.code for difference in use.differences}
        if codes.ROPE_AMPLITUDE in own and codes.ROPE_FREQUENCIES in wrong:
            own -= {codes.ROPE_AMPLITUDE} if describe(evidence.found, use.site).theta else set()
        found |= own
    return found


def _obstacle(sampler: Sampler) -> str:
    if sampler.tables_are_inputs:
        return "its tables are inputs, whose columns are the caller's affair"
    return "it rotates the whole cache at each step" if sampler.rotates_past else ""


def _as_it_should_be(use: Use, kept: Collection[Code]) -> Rope:
    """The file's own order of channels stays where it is right, since q and k must agree on it."""
    rope = use.variant.rope
    core = next((rotation.core for rotation in use.rotations if rotation.core), None)
    own = (core or use.site).pattern.layout
    mispaired = any(
        difference.code is codes.ROPE_PAIRING and not (difference.excusable and difference.code in kept)
        for difference in use.differences
    )
    if own and own.pairs == rope.layout.pairs and not mispaired:
        rope = replace(rope, layout=replace(rope.layout, pairing=own.pairing))
    expected = use.comparison.expected if use.comparison else None
    if (
        expected
        and codes.ROPE_PAIRING in kept
        and isinstance(rope.schedule, Fixed)
        and len(expected.pairs) == rope.layout.pairs
    ):
        schedule = replace(rope.schedule, frequencies=frozen(expected.frequencies(1)))
        rope = replace(rope, schedule=schedule, axes=tuple(expected.axes.tolist()))
    if expected and expected.own_amplitude and codes.ROPE_AMPLITUDE in kept:
        rope = replace(rope, amplitude=expected.own_amplitude)
    return rope
