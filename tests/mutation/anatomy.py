"""Finds the attention layers of a graph and their parts, from its data flow and its example values."""

from collections import defaultdict
from functools import cached_property

import numpy as np
from mutation.editor import SIZE_OPERATORS, reads, require

FUSED_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
FUSED_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization", "LayerNormalization")


class Anatomy:
    """Sorts the values of a graph. Activations are those that depend on what the tokens or pixels hold."""

    def __init__(self, editor, feeder):
        self.editor = editor
        self.feeder = feeder
        self.nodes = list(editor.nodes)
        self.examples = editor.examples
        self.producers = editor.producers
        self.consumers = defaultdict(list)
        self.activations = {feeder.content, *feeder.pasts}
        self.constants = {tensor.name for tensor in editor.model.graph.initializer}
        self.projections = []
        # These are the outputs of the projections, before and after their biases.
        self.projected = set()
        for node in self.nodes:
            self.classify(node)

    def classify(self, node):
        inputs = reads(node)
        outputs = [name for name in node.output if name]
        for name in inputs:
            self.consumers[name].append(node)
        if self.constants.issuperset(inputs):
            self.constants.update(outputs)
        if node.op_type in SIZE_OPERATORS or self.activations.isdisjoint(inputs):
            return
        self.activations.update(outputs)
        if (
            node.op_type in ("MatMul", "Gemm")
            and inputs[1] in self.constants
            and self.is_weight_matrix(inputs[1])
        ):
            self.projections.append(node)
            self.projected.update(outputs)
        elif node.op_type == "Add" and self.projected & set(inputs) and any(map(self.is_learned, inputs)):
            self.projected.update(outputs)

    def is_weight_matrix(self, name):
        # A matrix that only exchanges and negates channels is part of a rotation.
        return self.examples[name].ndim == 2 and len(np.unique(self.examples[name][0])) > 3

    def is_learned(self, name):
        """Return whether the value is a bias or a norm's weight, or is folded into one."""
        example = self.examples.get(name)
        if name not in self.constants or example.dtype.kind != "f" or example.squeeze().ndim != 1:
            return False
        is_named_so = "weight" in name or "bias" in name
        if not is_named_so and len(np.unique(example)) < max(4, example.size // 2):
            return False
        # Frequencies look the same, but they are applied to positions.
        results = [node.output[0] for node in self.consumers[name]]
        return any(result in self.activations or self.is_learned(result) for result in results)

    def is_float(self, name):
        return self.examples[name].dtype.kind == "f"

    def upstream(self, names):
        """Return these values and all that they are computed from, as far back as the projections."""
        found = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in found:
                continue
            found.add(name)
            node = self.producers.get(name)
            if node is None or name in self.projected:
                continue
            if node.op_type not in SIZE_OPERATORS or node.input[0] not in self.activations:
                pending += reads(node)
        return found

    def downstream(self, names):
        """Return these activations and all that are computed from them, up to the next projections."""
        found = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in found or name not in self.activations or name in self.projected:
                continue
            found.add(name)
            pending += [output for node in self.consumers[name] for output in node.output]
        return found

    def nodes_of(self, names):
        names = names - self.projected
        return [node for node in self.nodes if not names.isdisjoint(node.output)]

    def choose_layer(self, name=None):
        """Return the layer with that name, or else any."""
        cores = [node for node in self.nodes if node.op_type in ("Softmax", *FUSED_ATTENTION)]
        named = [node for node in cores if node.output[0] == name]
        return Layer(self, self.editor.choose(named or cores))


class Layer:
    """One attention layer, around its Softmax or its fused node. An edge is a node and an input's index."""

    def __init__(self, anatomy, core):
        self.anatomy = anatomy
        self.examples = anatomy.examples
        self.core = core
        self.name = core.output[0]
        self.is_fused = core.op_type != "Softmax"
        own = anatomy.upstream(reads(core)) & anatomy.activations
        self.values = anatomy.upstream(anatomy.downstream([*own, *core.output]))
        self.nodes = anatomy.nodes_of(self.values)
        self.edges = [(node, slot) for node in self.nodes for slot, name in enumerate(node.input) if name]

    def with_type(self, *op_types):
        return [node for node in self.nodes if node.op_type in op_types]

    def edges_where(self, test):
        return [(node, slot) for node, slot in self.edges if test(node.input[slot])]

    @cached_property
    def products(self):
        """These are the products of queries with keys, and of weights with values."""
        activations = self.anatomy.activations
        products = [node for node in self.with_type("MatMul") if activations.issuperset(node.input)]
        require(len(products) == 2)
        return products

    def edge_of(self, role):
        """Return the edge by which "q", "k" or "v" enters the attention itself."""
        slot = "qkv".index(role)
        if self.is_fused:
            # A packed projection enters by the first input alone.
            require(self.core.input[1])
            return self.core, slot
        return (self.products[1], 1) if role == "v" else (self.products[0], slot)

    def path_of(self, role):
        node, slot = self.edge_of(role)
        return self.anatomy.upstream([node.input[slot]])

    @cached_property
    def table_edges(self):
        """These are the edges by which cosines and sines meet the queries and keys."""
        edges = []
        for node, slot in self.edges:
            name = node.input[slot]
            rotates = (
                node.op_type in ("Mul", "RotaryEmbedding") and node.output[0] in self.anatomy.activations
            )
            if rotates and name not in self.anatomy.activations and self.is_table(name):
                edges.append((node, slot))
        return edges

    def is_table(self, name):
        example = self.examples[name]
        return self.anatomy.is_float(name) and example.squeeze().ndim > 1 and len(np.unique(example)) > 4

    def is_cosine(self, name):
        # The first positions have small angles, so their cosines are mostly near one.
        rows = np.take(self.examples[name], range(5), self.token_axis(name))
        return rows.mean() > 0.45

    def token_axis(self, name):
        # In the examples, the batch and the heads are fewer than five, and the tokens are not.
        axes = [axis for axis, size in enumerate(self.examples[name].shape[:-1]) if size >= 5]
        require(axes)
        return axes[0]

    @cached_property
    def table_values(self):
        return self.anatomy.upstream(node.input[slot] for node, slot in self.table_edges)

    @cached_property
    def position_edges(self):
        """These are the edges at which integer positions become angles or select rows."""
        edges = []
        for node, slot in self.edges:
            example = self.examples[node.input[slot]]
            makes_tables = node.output[0] in self.table_values or node.op_type == "RotaryEmbedding"
            is_positions = example.dtype.kind == "i" and example.size >= 5
            varies = node.input[slot] not in self.anatomy.constants
            if makes_tables and is_positions and varies and self.anatomy.is_float(node.output[0]):
                edges.append((node, slot))
        return edges

    @cached_property
    def mask_edges(self):
        if self.is_fused:
            has_mask = self.core.op_type == "Attention" and any(self.core.input[3:4])
            return [(self.core, 3)] if has_mask else []
        scores = self.anatomy.downstream(self.products[0].output) & self.anatomy.upstream(self.core.input)
        others = self.anatomy.activations | self.anatomy.constants
        return [
            (node, slot)
            for node, slot in self.edges
            if node.output[0] in scores and node.input[slot] not in others
        ]

    @cached_property
    def mask_values(self):
        return self.anatomy.upstream(node.input[slot] for node, slot in self.mask_edges)
