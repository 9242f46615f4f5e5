"""Every rotation in a graph, and every look-alike with the reason that it is none."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.detect.rotations import fused
from rope_export.detect.rotations.pattern_from_terms import decode
from rope_export.detect.rotations.patterns import Pattern, Rows
from rope_export.detect.rotations.regions import VIEWS, Region, is_seed, regions_around
from rope_export.detect.rotations.terms import NotRopeError, Tracer
from rope_export.detect.tables.table import Fingerprints, Table, fused_tables, unexpanded
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.runtimes.weightless.operators import form_of

MAX_TRACED_TOKENS = 4096
# The region among those around a seed, its pattern, and each table as a place among the region's own.
Reading = tuple[int, Pattern, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Rotation:
    # The sum of its two terms, or the operator that holds it.
    node: ir.Node
    pattern: Pattern
    tables: tuple[Table, ...]
    # None inside an attention operator, where it serves both q and k.
    region: Region | None
    # The largest part of it in whose place one of our own rotations fits.
    core: "Rotation | None" = None

    @property
    def name(self) -> str:
        return str((self.region.y if self.region else self.node.outputs[0]).name)


class RotationFinder:
    def __init__(self, probes: Sequence[Evaluation], far: Evaluation, fingerprints: Fingerprints) -> None:
        self._probes = probes
        self._far = far
        self._fingerprints = fingerprints
        self._flow = far.flow
        # The layers of a model are alike, so each form is decoded once.
        self._answers: dict[Hashable, list[Reading] | str] = {}
        self.look_alikes: dict[ir.Node, str] = {}

    def rotations(self) -> Iterator[Rotation]:
        taken = set[ir.Node]()
        for node in self._flow.order:
            is_attention = operator(node) == GROUP_QUERY_ATTENTION and fused.rotates_inside(node)
            if node in taken or not (is_attention or is_seed(node, self._flow)):
                continue
            try:
                rotation = self._inside(node) if is_attention else self._around(node)
            except (NotRopeError, RunError) as error:
                self.look_alikes[node] = str(error)
                continue
            taken.update(rotation.region.nodes if rotation.region else ())
            yield rotation

    def _running(self, node: ir.Node) -> list[Evaluation]:
        running = [probe for probe in self._probes if probe.runs(node)]
        if not running and self._far.step.size.tokens <= MAX_TRACED_TOKENS and self._far.runs(node):
            return [self._far]
        if not running:
            raise NotRopeError("it stands in a branch that small inputs do not take")
        return running

    def _inside(self, node: ir.Node) -> Rotation:
        evaluation = self._running(node)[0]
        tables = fused_tables(node)
        if any(value in self._flow.content for table in tables for value in table.sources):
            raise NotRopeError("its positions depend on the tokens")
        rows: Rows = ("batch", "tokens")
        return Rotation(node, Pattern.of(fused.layout_of(node, evaluation), "pairs", rows), tables, None)

    def _around(self, seed: ir.Node) -> Rotation:
        if not (regions := regions_around(seed, self._flow)):
            raise NotRopeError("it adds up different tensors")
        probes = self._running(seed)
        regions = _worth_decoding(regions, probes[0])
        key = tuple(self._form(region, probes) for region in regions)
        if key not in self._answers:
            try:
                self._answers[key] = _best(regions, probes)
            except NotRopeError as error:
                self._answers[key] = str(error)
        if isinstance(answer := self._answers[key], str):
            raise NotRopeError(answer)
        whole, *core = (
            Rotation(
                seed, pattern, tuple(_possible_tables(regions[index])[at] for at in places), regions[index]
            )
            for index, pattern, places in answer
        )
        return replace(whole, core=core[0] if core else None)

    def _form(self, region: Region, probes: list[Evaluation]) -> Hashable:
        inner = {
            value: at for at, value in enumerate((region.x, *(v for n in region.nodes for v in n.outputs)))
        }

        def operand(value: ir.Value | None) -> Hashable:
            if value is None or value in inner:
                return inner.get(value) if value else None
            return self._fingerprints.of(Table(value))

        nodes = tuple((form_of(node), tuple(map(operand, node.inputs))) for node in region.nodes)
        return nodes, tuple(probe.shape(region.x) for probe in probes)


def _possible_tables(region: Region) -> list[Table]:
    """In an order that is the same for regions of one form."""
    tables: list[Table] = []
    for node in region.nodes:
        if operator(node) in fused.ROTARY_OPERATORS:
            tables += fused_tables(node)
        tables += [Table(unexpanded(value)) for value in node.inputs if value]
    return tables


def _worth_decoding(regions: list[Region], probe: Evaluation) -> list[Region]:
    """For each end: the starts of its shape that differ by more than views, or else the nearest."""
    by_end: dict[ir.Value, list[Region]] = {}
    for region in regions:
        by_end.setdefault(region.y, []).append(region)
    chosen: list[Region] = []
    for end, around in by_end.items():
        alike = [region for region in around if probe.shape(region.x) == probe.shape(end)] or around[:1]
        moves = {
            sum(operator(node) not in VIEWS for node in region.nodes): region for region in reversed(alike)
        }
        chosen += reversed(moves.values())
    return chosen


def _best(regions: list[Region], probes: list[Evaluation]) -> list[Reading]:
    """The one that shows the most: all pairs, the channels that pass, the prefix, and any reordering.

    Then the best of those that can be replaced, if any can.
    """
    tracer = Tracer(probes[0])
    reasons = []
    decoded = []
    for index, region in enumerate(regions):
        try:
            decoded.append((index, *decode(tracer, region)))
        except (NotRopeError, RunError) as error:
            reasons.append(str(error))
    if not decoded:
        raise NotRopeError(reasons[0])
    innermost = decoded[0][1]

    def shown(each: tuple[int, Pattern, tuple[Table, ...]]) -> tuple[int, ...]:
        index, pattern, _ = each
        extent = "tokens" in pattern.rows, len(pattern.read), pattern.head_dim, pattern.has_prefix
        reordering = pattern.read != innermost.read, pattern.write != innermost.write
        return *extent, *reordering, pattern.arrangement is not None, -len(regions[index].nodes)

    decoded.sort(key=shown, reverse=True)
    index, pattern, _ = decoded[0]
    for probe in probes[1:]:
        try:
            other, _ = decode(Tracer(probe), regions[index])
        except RunError as error:
            if probe.runs(regions[index].nodes[-1]):
                raise NotRopeError(f"it could not be read at a second size. {error}") from error
            continue
        if (other.read, other.write, other.cos, other.sin) != (
            pattern.read,
            pattern.write,
            pattern.cos,
            pattern.sin,
        ):
            raise NotRopeError("it pairs its channels in another way at another size")
    cores = [
        each
        for each in decoded
        if each[1].layout and each[1].arrangement and len(each[1].read) == len(pattern.read)
    ]
    return [
        (at, own, tuple(map(_possible_tables(regions[at]).index, tables)))
        for at, own, tables in decoded[:1] + cores[:1]
    ]
