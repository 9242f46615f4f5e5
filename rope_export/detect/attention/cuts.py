"""Cuts an attention layer out of a graph, from the results of its projections to its output projection.

The cut keeps the file's own nodes for the positions, the tables, the mask and the cache.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.layer_probes import OTHER, K, Q, Roles, V
from rope_export.detect.attention.projections import Projection, Projections
from rope_export.detect.attention.search import Attention
from rope_export.detect.sites import Detection
from rope_export.onnx_files.dataflow import SHAPE_READERS, Flow, operands, upstream, value_inputs
from rope_export.onnx_files.interface.signature import CacheEntry
from rope_export.onnx_files.nodes import operator
from rope_export.verdict.findings import node_name

# A node, and the place of one of its inputs.
Slot = tuple[ir.Node, int]


class NoCutError(RunError):
    """The message completes "The layer could not be cut out, since ..."."""


@dataclass(frozen=True, eq=False)
class Cut:
    flow: Flow
    attentions: Sequence[Attention]
    # For each If around the attention, the branch that holds it.
    branches: Mapping[ir.Node, ir.Graph]
    # The projections that attention reads, in the order of the graph.
    sources: Sequence[Projection] = ()
    # Projections of what the layer itself has computed, such as a latent that is expanded into k and v.
    expansions: Sequence[Projection] = ()
    # Other layers' projections, where one tensor holds the cache of them all.
    bystanders: Sequence[Projection] = ()
    # The input of the output projection comes first, and then the presents.
    outputs: Sequence[ir.Value] = ()
    output_channel_axis: int = -1
    has_output_projection: bool = True
    cache: Sequence[CacheEntry] = ()

    @cached_property
    def starts(self) -> set[ir.Value]:
        return {projection.result for projection in (*self.sources, *self.bystanders)}

    @cached_property
    def _expanded(self) -> dict[ir.Node | None, ir.Value]:
        return {projection.result.producer(): projection.operand for projection in self.expansions}

    def elements_of(self, node: ir.Node) -> list[ir.Value]:
        """Return the values whose elements the node reads in this cut."""
        if node in self._expanded:
            return [self._expanded[node]]
        # What follows from the sizes and the mask is computed even for its shape, since it may hold a limit.
        sources = node.inputs if operator(node) in SHAPE_READERS else ()
        computed = [
            source for source in sources if source and source.producer() and source not in self.flow.content
        ]
        return [self.resolved(value) for value in computed or value_inputs(node)]

    def resolved(self, value: ir.Value) -> ir.Value:
        """Look through each If around the attention, to the branch that holds it."""
        while (node := value.producer()) and node in self.branches:
            value = self.branches[node].outputs[value.index() or 0]
        return value

    def behind(self, values: Iterable[ir.Value], stop: Collection[ir.Value] = ()) -> list[ir.Node]:
        """Return the nodes that compute these values as the graph runs. Constants are left out."""

        def dependent_inputs(node: ir.Node) -> list[ir.Value]:
            return [value for value in self.elements_of(node) if value in self.flow.dependent]

        wanted = [value for value in values if value in self.flow.dependent]
        return upstream(wanted, {*self.starts, *stop}, dependent_inputs)

    @cached_property
    def nodes(self) -> list[ir.Node]:
        return sorted(self.behind(self.outputs), key=self.flow.order.__getitem__)

    @cached_property
    def _read_by_role(self) -> dict[str, tuple[set[ir.Node], set[ir.Value]]]:
        read = {}
        for role, side in ((Q, "queries"), (K, "keys"), (V, "values")):
            values = [value for attention in self.attentions for value in getattr(attention, side)]
            nodes = self.behind(values)
            read[role] = set(nodes), {*values, *(value for node in nodes for value in self.elements_of(node))}
        return read

    def roles_of(self, source: Projection) -> Roles:
        roles = [role for role, (_, values) in self._read_by_role.items() if source.result in values]
        return frozenset(roles or [OTHER])

    def roles_at(self, slot: Slot) -> Roles:
        node, _ = slot
        return frozenset(
            [role for role, (nodes, _) in self._read_by_role.items() if node in nodes] or [OTHER]
        )

    @cached_property
    def constants(self) -> dict[Slot, ir.Value]:
        """Every use of a value that no input decides."""
        return {
            (node, index): value
            for node in self.nodes
            if node not in self._expanded and operator(node) not in SHAPE_READERS
            for index, value in enumerate(node.inputs)
            if value is not None and value not in self.flow.dependent
        }

    def reads_shape_from_outside(self, node: ir.Node) -> bool:
        """Such a shape is inferred, since the tensor that has it is not computed here."""
        return operator(node) in SHAPE_READERS and node.inputs[0] not in self._computed

    @cached_property
    def _computed(self) -> set[ir.Value]:
        expanded = {projection.result for projection in self.expansions}
        own = (output for node in self.nodes if node not in self._expanded for output in node.outputs)
        return {*self.starts, *expanded, *own}


class Cutter:
    def __init__(self, found: Detection) -> None:
        self._flow = found.evaluator.flow
        self._graph = found.evaluator.model.graph
        self._signature = found.evaluator.feeder.signature
        self._projections = Projections(found.probes[0], self._signature.two_dimensional)
        self._live = set(upstream(self._graph.outputs, inputs_of=operands))

    def cuts(self, attentions: Sequence[Attention]) -> list[Cut]:
        """Return one layer's cut, or one for each branch of an If that holds the layer.

        Raises:
            RunError: The layer cannot be told apart from the rest of the graph.
        """
        by_graph: dict[ir.Graph | None, list[Attention]] = {}
        for attention in attentions:
            by_graph.setdefault(attention.node.graph, []).append(attention)
        cuts = [self._cut(group) for group in by_graph.values()]
        # The branch for prompts reads no past, and still has to fill the cache.
        read = {value.name for cut in cuts for node in cut.nodes for value in cut.elements_of(node)}
        cache = [entry for entry in self._signature.cache if entry.past in read and entry.present]
        return [self._with_cache(cut, cache) for cut in cuts]

    def _cut(self, attentions: Sequence[Attention]) -> Cut:
        cut = Cut(self._flow, attentions, dict(self._branches_around(attentions[0].node)))
        cut = self._with_end(cut)
        [end] = cut.outputs
        sources = self._projections_behind(cut, [end])
        expansions = [projection for projection in sources if self._expands(cut, projection, sources)]
        cut = replace(cut, expansions=expansions)
        return replace(cut, sources=self._projections_behind(cut, [end]))

    def _with_cache(self, cut: Cut, cache: Sequence[CacheEntry]) -> Cut:
        by_name = {value.name: value for value in self._graph.outputs}
        presents = [cut.resolved(by_name[entry.present]) for entry in cache]
        bystanders = [
            projection
            for projection in self._projections_behind(cut, presents)
            if projection not in cut.sources
        ]
        return replace(cut, bystanders=bystanders, outputs=[*cut.outputs, *presents], cache=cache)

    def _branches_around(self, node: ir.Node) -> Iterator[tuple[ir.Node, ir.Graph]]:
        while node.graph is not None and (owner := self._flow.owners.get(node.graph)):
            if operator(owner) != "If":
                raise NoCutError(f"it stands inside a {owner.op_type} node")
            yield owner, node.graph
            node = owner

    def _with_end(self, cut: Cut) -> Cut:
        """Follow attention's result to the output projection, or else to the residual stream or an output."""
        pending = [attention.node.outputs[0] for attention in cut.attentions]
        seen = set(pending)
        projected: dict[ir.Value, int] = {}
        added = set[ir.Value]()
        while pending:
            value = pending.pop()
            for reader, results in self._readers(value):
                if self._projections.is_projection(reader):
                    projected[self._projections.operand_of(reader)] = 1 if "Conv" in reader.op_type else -1
                elif self._adds_residual(reader, seen, cut):
                    added.add(value)
                else:
                    pending += [result for result in results if result not in seen]
                    seen.update(results)
        ends = {*projected, *added} or seen.intersection(self._graph.outputs)
        if len(ends) != 1:
            name = node_name(cut.attentions[0].node)
            raise NoCutError(f"the result of {name} goes to {len(ends)} places, and not to one projection")
        [end] = ends
        return replace(
            cut,
            outputs=[cut.resolved(end)],
            output_channel_axis=projected.get(end, -1),
            has_output_projection=not added and bool(projected),
        )

    def _adds_residual(self, node: ir.Node, of_attention: Collection[ir.Value], cut: Cut) -> bool:
        """Tell whether the node adds something that was there before the softmax."""
        order = self._flow.order
        softmax = cut.attentions[0].node
        others = (
            value for value in value_inputs(node) if value in self._flow.content and value not in of_attention
        )
        producers = (value.producer() for value in others)
        return operator(node) == "Add" and any(
            producer is None or order[producer] < order[softmax] for producer in producers
        )

    def _readers(self, value: ir.Value) -> Iterator[tuple[ir.Node, Sequence[ir.Value]]]:
        for node in value.consumers():
            if node in self._live and value in value_inputs(node):
                # The scale of a dynamic quantizer goes around the projection that takes its integers.
                yield node, node.outputs[:1] if operator(node) == "DynamicQuantizeLinear" else node.outputs
        if value.graph is not None and (owner := self._flow.owners.get(value.graph)):
            pairs = zip(value.graph.outputs, owner.outputs, strict=False)
            yield owner, [outer for inner, outer in pairs if inner is value]

    def _projections_behind(self, cut: Cut, values: Sequence[ir.Value]) -> list[Projection]:
        expanded = {expansion.result for expansion in cut.expansions}
        pending = list(values)
        seen = set(values)
        found = []
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value not in self._flow.content:
                continue
            if value not in expanded and (projection := self._projections.giving(value)):
                found.append(projection)
                continue
            inputs = cut.elements_of(node)
            pending += [each for each in inputs if each not in seen]
            seen.update(inputs)
        return sorted(found, key=lambda each: self._flow.order[each.node])

    def _expands(self, cut: Cut, projection: Projection, sources: Sequence[Projection]) -> bool:
        """Tell whether it projects another of the sources, and not the residual stream."""
        if len({source.operand for source in sources}) == 1:
            return False
        behind = self._projections_behind(cut, [projection.operand])
        return bool(behind) and all(each in sources for each in behind)
