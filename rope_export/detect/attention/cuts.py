"""Cuts an attention layer out of a graph, so that it can run without the model's weights.

A cut is the nodes from the results of the q, k and v projections to the input of the output projection. It
keeps the file's own nodes for the positions, the tables, the mask and the cache.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.layer_probes import OTHER, K, Q, Roles, V
from rope_export.detect.attention.projections import Projection, Projections, channel_axis_of
from rope_export.detect.attention.search import Attention, exits_from_subgraph
from rope_export.detect.rotations.regions import content_inputs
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
    """One attention layer as a part of its graph: where it starts, where it ends, and the nodes between."""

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
        """The projected values that the cut takes as its inputs."""
        return {projection.result for projection in (*self.sources, *self.bystanders)}

    @cached_property
    def _expanded(self) -> dict[ir.Node | None, ir.Value]:
        """For the last node of each expansion, the value that is expanded."""
        return {projection.result.producer(): projection.operand for projection in self.expansions}

    def elements_of(self, node: ir.Node) -> list[ir.Value]:
        """Return the values whose elements the node reads in this cut."""
        if node in self._expanded:
            return [self._expanded[node]]

        inputs = value_inputs(node)
        if operator(node) in SHAPE_READERS:
            # What follows from the sizes and the mask is computed even for its shape: it may hold a limit.
            inputs = [
                value
                for value in node.inputs
                if value and value.producer() and value not in self.flow.content
            ]
        return [self.resolved(value) for value in inputs]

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
        """For each of q, k and v, the nodes and the values that it is computed from."""
        operands_by_role: dict[str, list[ir.Value]] = {Q: [], K: [], V: []}
        for attention in self.attentions:
            operands_by_role[Q] += attention.queries
            operands_by_role[K] += attention.keys
            operands_by_role[V] += attention.values

        read = {}
        for role, values in operands_by_role.items():
            nodes = self.behind(values)
            inputs = [value for node in nodes for value in self.elements_of(node)]
            read[role] = set(nodes), {*values, *inputs}
        return read

    def roles_of(self, source: Projection) -> Roles:
        """Return which of q, k and v a projection feeds."""
        roles = [role for role, (_, values) in self._read_by_role.items() if source.result in values]
        return frozenset(roles or [OTHER])

    def roles_at(self, slot: Slot) -> Roles:
        """Return which of q, k and v the slot's node helps to compute."""
        node, _ = slot
        roles = [role for role, (nodes, _) in self._read_by_role.items() if node in nodes]
        return frozenset(roles or [OTHER])

    @cached_property
    def constants(self) -> dict[Slot, ir.Value]:
        """Every use of a value that no input decides."""
        constants = {}
        for node in self.nodes:
            if node in self._expanded or operator(node) in SHAPE_READERS:
                continue
            for index, value in enumerate(node.inputs):
                if value is not None and value not in self.flow.dependent:
                    constants[node, index] = value
        return constants

    def reads_shape_from_outside(self, node: ir.Node) -> bool:
        """Tell whether the node reads the shape of a tensor that the cut lacks, which must be inferred."""
        return operator(node) in SHAPE_READERS and node.inputs[0] not in self._computed

    @cached_property
    def _computed(self) -> set[ir.Value]:
        """The values that exist when the cut runs."""
        computed = self.starts | {projection.result for projection in self.expansions}
        for node in self.nodes:
            if node not in self._expanded:
                computed.update(node.outputs)
        return computed


class Cutter:
    """Makes the cuts of one graph's attention layers."""

    def __init__(self, detection: Detection) -> None:
        evaluator = detection.evaluator
        self._flow = evaluator.flow
        self._graph = evaluator.model.graph
        self._signature = evaluator.feeder.signature
        self._projections = Projections(detection.probes[0], self._signature.two_dimensional)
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

        # The branches share one cache: the one for prompts reads no past, and still has to fill it.
        names_read = set[str | None]()
        for cut in cuts:
            for node in cut.nodes:
                names_read.update(value.name for value in cut.elements_of(node))
        cache = [entry for entry in self._signature.cache if entry.past in names_read and entry.present]
        return [self._with_cache(cut, cache) for cut in cuts]

    def _cut(self, attentions: Sequence[Attention]) -> Cut:
        cut = Cut(self._flow, attentions, dict(self._branches_around(attentions[0].node)))
        cut = self._with_end(cut)
        [end] = cut.outputs

        # An expansion lies inside the layer, so the sources are looked for again behind it.
        sources = self._projections_behind(cut, [end])
        expansions = [projection for projection in sources if self._expands(cut, projection, sources)]
        cut = replace(cut, expansions=expansions)
        return replace(cut, sources=self._projections_behind(cut, [end]))

    def _with_cache(self, cut: Cut, cache: Sequence[CacheEntry]) -> Cut:
        """Return the cut with the presents among its outputs, and any other projections that those need."""
        by_name = {value.name: value for value in self._graph.outputs}
        presents = [cut.resolved(by_name[entry.present]) for entry in cache]
        bystanders = [
            projection
            for projection in self._projections_behind(cut, presents)
            if projection not in cut.sources
        ]
        return replace(cut, bystanders=bystanders, outputs=[*cut.outputs, *presents], cache=cache)

    def _branches_around(self, node: ir.Node) -> Iterator[tuple[ir.Node, ir.Graph]]:
        """Yield each If around the node, innermost first, with the branch that holds it."""
        while node.graph is not None and (owner := self._flow.owners.get(node.graph)):
            if operator(owner) != "If":
                raise NoCutError(f"it stands inside a {owner.op_type} node")
            yield owner, node.graph
            node = owner

    def _with_end(self, cut: Cut) -> Cut:
        """Follow attention's result to the output projection, or else to the residual stream or an output."""
        pending = [attention.node.outputs[0] for attention in cut.attentions]
        seen = set(pending)
        # The operands of the projections that are reached, each with its channel axis.
        projected: dict[ir.Value, int] = {}
        added_to_residual = set[ir.Value]()
        while pending:
            value = pending.pop()
            for reader, results in self._readers(value):
                if self._projections.is_projection(reader):
                    projected[self._projections.operand_of(reader)] = channel_axis_of(reader)
                elif self._adds_residual(reader, seen, cut):
                    added_to_residual.add(value)
                else:
                    pending += [result for result in results if result not in seen]
                    seen.update(results)

        ends = {*projected, *added_to_residual} or seen.intersection(self._graph.outputs)
        if len(ends) != 1:
            name = node_name(cut.attentions[0].node)
            raise NoCutError(f"the result of {name} goes to {len(ends)} places, and not to one projection")
        [end] = ends
        return replace(
            cut,
            outputs=[cut.resolved(end)],
            output_channel_axis=projected.get(end, -1),
            has_output_projection=not added_to_residual and bool(projected),
        )

    def _adds_residual(self, node: ir.Node, from_attention: Collection[ir.Value], cut: Cut) -> bool:
        """Tell whether the node adds something that was there before the softmax."""
        if operator(node) != "Add":
            return False
        order = self._flow.order
        softmax = cut.attentions[0].node
        addends = [value for value in content_inputs(node, self._flow) if value not in from_attention]
        producers = [value.producer() for value in addends]
        return any(producer is None or order[producer] < order[softmax] for producer in producers)

    def _readers(self, value: ir.Value) -> Iterator[tuple[ir.Node, Sequence[ir.Value]]]:
        """Yield each node that passes the value's elements on, with the outputs that carry them."""
        for node in value.consumers():
            if node not in self._live or value not in value_inputs(node):
                continue
            if operator(node) == "DynamicQuantizeLinear":
                # The scale of a dynamic quantizer goes around the projection that takes its integers.
                yield node, node.outputs[:1]
            else:
                yield node, node.outputs
        for owner, result in exits_from_subgraph(value, self._flow):
            yield owner, [result]

    def _projections_behind(self, cut: Cut, values: Sequence[ir.Value]) -> list[Projection]:
        """Return the nearest projections that the values come from, past any expansion, in graph order."""
        expanded = {expansion.result for expansion in cut.expansions}
        pending = list(values)
        seen = set(values)
        projections = []
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value not in self._flow.content:
                continue
            if value not in expanded and (projection := self._projections.with_result(value)):
                projections.append(projection)
                continue
            inputs = cut.elements_of(node)
            pending += [operand for operand in inputs if operand not in seen]
            seen.update(inputs)
        return sorted(projections, key=lambda projection: self._flow.order[projection.node])

    def _expands(self, cut: Cut, projection: Projection, sources: Sequence[Projection]) -> bool:
        """Tell whether it projects another of the sources, and not the residual stream."""
        if len({source.operand for source in sources}) == 1:
            return False
        behind = self._projections_behind(cut, [projection.operand])
        return bool(behind) and all(earlier in sources for earlier in behind)
