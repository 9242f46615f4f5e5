"""Turns a decoder's Attention nodes into GroupQueryAttention, as onnxruntime-genai runs it.

That operator makes its own mask, can rotate q and k, and writes into a cache that the caller allocates once.
It is told a length for each sample in place of a mask, so `genai_inputs.py` refuses what that cannot say.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError, RunError, UnsupportedError
from rope_export.core.position_range import MIN_SEQUENCE_POSITIONS
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size, counted
from rope_export.detect.probes import PAST, far_probe
from rope_export.detect.rotations import fused
from rope_export.detect.tables.table import Fingerprints, Table, fused_tables
from rope_export.onnx_files.editing import Editor, replace_outputs, runtime_node
from rope_export.onnx_files.interface.signature import CONTENT, Role
from rope_export.onnx_files.metadata import record_last_position, recorded_last_position
from rope_export.onnx_files.nodes import operator, readers
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.fusion.attention import attentions_in
from rope_export.rewrite.fusion.base import CannotFuseError, Reasons, type_of, varied_probes
from rope_export.rewrite.fusion.heads import HeadOrder, HeadTracer
from rope_export.rewrite.fusion.kernels import PackedAttention, packed_attentions, real_tokens
from rope_export.rewrite.fusion.layers import PAST_INPUT
from rope_export.rewrite.fusion.masks import padding_input
from rope_export.rewrite.fusion.weights import join_projections
from rope_export.rewrite.rotations.fused_operators import MAX_STORED
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator

# The kernels take only head sizes that are a multiple of this. To rotate, the pairs must be one too.
ALIGNMENT = 8


@dataclass(frozen=True)
class _InnerRotation:
    """A layer's rotation as the operator can do it."""

    # q and k before they are rotated.
    operands: list[ir.Value]
    # cos and sin, with a row for each position.
    tables: tuple[np.ndarray, ...]
    is_interleaved: bool


@dataclass(frozen=True)
class _Replacement:
    attention: PackedAttention
    rotation: _InnerRotation | None
    # q, k and v as the operator takes them, and the tensor that they are cut from if there is one.
    operands: list[ir.Value]
    packed: ir.Value | None


def require_decoder(file: OnnxFile) -> None:
    """Raise UnsupportedError unless the file has the inputs that onnxruntime-genai feeds."""
    signature = file.signature
    is_dynamic = not signature.fixed("tokens") and signature.cache_layout == "growing"
    has_tokens = any("tokens" in info.axes for info in signature.having(*CONTENT))
    if not signature.decodes or not is_dynamic or not has_tokens or padding_input(file) is None:
        raise UnsupportedError(
            "Target genai is for a decoder with an attention_mask, a KV cache and dynamic sizes.",
            "Use --target onnxruntime, or export the model with `rope-export backbone --target genai`.",
        )


class UseGroupQueryAttention(Rewrite):
    work = "Making GroupQueryAttention"

    def __init__(self, workspace: Workspace, max_position: int | None) -> None:
        super().__init__(workspace)
        self._max_position = max_position
        self._stored: dict[int, ir.Value] = {}

    def rewrite(self, model: ir.Model) -> None:
        if not any(operator(node) == "Attention" for node in model.graph):
            return
        probes = varied_probes(self.file)
        tables = _TableMaker(self.file, probes, self._position_count())
        refused = Reasons()
        rotated_ahead = Reasons()
        layers = []
        packed = {attention.node: attention for attention in packed_attentions(self.file, probes)}
        for other in attentions_in(probes[0].flow):
            if operator(other.node) == "Attention" and other.node not in packed:
                refused.add(other.layer, CannotFuseError("it is not handed its past apart from its new keys"))
        for attention in packed.values():
            try:
                _require_suitable(attention)
            except CannotFuseError as error:
                refused.add(attention.layer, error)
                continue
            rotation = None
            try:
                rotation = tables.rotation_of(attention)
            except (CannotFuseError, RunError, RequestError) as error:
                rotated_ahead.add(attention.layer, error)
            operands = [*rotation.operands, attention.operands[2]] if rotation else attention.operands
            layers.append(_Replacement(attention, rotation, operands, _sliced_from(operands, probes)))

        self.observed.left_alone += refused.lines("attention is not GroupQueryAttention")
        self.observed.left_alone += rotated_ahead.lines("q and k are rotated ahead of GroupQueryAttention")
        if layers:
            self._replace(model, layers)

    def _position_count(self) -> int:
        lasts = self._max_position, recorded_last_position(self.file.model)
        return min((last + 1 for last in lasts if last is not None), default=MIN_SEQUENCE_POSITIONS)

    def _replace(self, model: ir.Model, layers: Sequence[_Replacement]) -> None:
        padding = padding_input(self.file)
        assert padding is not None
        editor = Editor(model.graph[0])
        counts = editor.op("ReduceSum", real_tokens(editor, padding), [1], keepdims=0)
        # A sample with no token is refused by the guard. Until then, its index must not be negative.
        one = np.array(1, np.int32)
        last_indices = editor.op("Sub", editor.op("Max", counts, one), one)
        total = editor.op("Cast", editor.op("Gather", editor.op("Shape", padding), 1), to=ir.DataType.INT32)
        for layer in layers:
            self._replace_node(layer, [last_indices, total])

        rotations = [layer.rotation for layer in layers if layer.rotation]
        change = f"{counted(len(layers), 'attention layer')} became GroupQueryAttention"
        if rotations:
            change += f", {len(rotations)} with the rotation inside"
            record_last_position(model, len(rotations[0].tables[0]) - 1)
        self.observed.changed.append(change)

        signature = replace(self.file.signature, attends_by_length=True, counts_positions=bool(rotations))
        self.file.feeder = replace(self.file.feeder, signature=signature)
        self.file.follow_recorded_range()

    def _replace_node(self, layer: _Replacement, lengths: list[ir.Value]) -> None:
        attention = layer.attention
        rotation = layer.rotation
        old = attention.node
        editor = Editor(old)
        assert attention.visibility is not None
        attributes: dict[str, Any] = {
            "num_heads": attention.heads,
            "kv_num_heads": attention.key_heads,
            "scale": attention.scale,
            "softcap": attention.softcap,
            "local_window_size": attention.visibility.window or -1,
        }
        tables = []
        if rotation:
            tables = [self._stored_table(table) for table in rotation.tables]
            attributes |= {"do_rotary": 1, "rotary_interleaved": int(rotation.is_interleaved)}

        packed = layer.packed or join_projections(editor, layer.operands)
        inputs: list[ir.Value | None] = [packed, None, None] if packed else [*layer.operands]
        inputs += [*old.inputs[PAST_INPUT : PAST_INPUT + 2], *lengths, *tables]
        replace_outputs(old, runtime_node(editor, "GroupQueryAttention", inputs, attributes, outputs=3))

    def _stored_table(self, table: np.ndarray) -> ir.Value:
        if id(table) not in self._stored:
            graph = self.file.model.graph
            name = f"rope_export.table.{len(graph.initializers)}"
            tensor = ir.tensor(table, name=name)
            self._stored[id(table)] = ir.val(name, tensor.dtype, list(table.shape), const_value=tensor)
            graph.register_initializer(self._stored[id(table)])
        return self._stored[id(table)]


def _require_suitable(attention: PackedAttention) -> None:
    visibility = attention.visibility
    if not attention.has_cache or len(attention.node.outputs) < 3:
        raise CannotFuseError("it has no cache of its own")
    # The operator leaves padding out of its cache, whose buffer may be longer. No other node expects that.
    presents = attention.node.outputs[1:3]
    if any(next(readers(present, ("Cast", "Identity")), None) for present in presents):
        raise CannotFuseError("other nodes read its cache")
    if visibility is None or not visibility.is_causal or not visibility.hides_padding:
        raise CannotFuseError("its mask is not that of causality, padding and a window alone")
    if attention.head_dim != attention.value_dim or attention.head_dim % ALIGNMENT:
        raise CannotFuseError(f"its heads of k and v are not of one size that is a multiple of {ALIGNMENT}")


def _sliced_from(parts: Sequence[ir.Value], probes: Sequence[Evaluation]) -> ir.Value | None:
    """Return the packed tensor that holds just these, in this order, if they are cut from one."""
    tracer = HeadTracer(probes)
    wholes = set()
    end = 0
    for part in parts:
        shapes = [
            (batch, 1, tokens, width) for batch, tokens, width in (probe.shape(part) for probe in probes)
        ]
        source = tracer.source(part, shapes, HeadOrder.PACKED)
        if source.placement.start != end or source.dtype != type_of(part, probes):
            return None
        end += source.placement.size
        wholes.add((source.value, source.placement.columns))
    whole, columns = wholes.pop()
    return whole if not wholes and columns == end else None


class _TableMaker:
    """Evaluates a file's own cos and sin at every position, to store them for the operator."""

    def __init__(self, file: OnnxFile, probes: Sequence[Evaluation], count: int) -> None:
        self._signature = file.signature
        self._probes = probes
        self._count = count
        self._evaluator = PartialEvaluator(file.model, file.feeder)
        self._fingerprints = Fingerprints([*probes, far_probe(self._evaluator)])
        self._tables: dict[Hashable, np.ndarray | None] = {}

    def rotation_of(self, attention: PackedAttention) -> _InnerRotation | None:
        """Return the layer's rotation, or None if it has none just ahead. Raises CannotFuseError."""
        nodes = [node for value in attention.operands[:2] if (node := value.producer())]
        if len(nodes) != 2 or any(
            operator(node) not in (fused.ONNX_ROTARY, fused.RUNTIME_ROTARY) for node in nodes
        ):
            return None
        q_layout, k_layout = (fused.layout_of(node, self._probes[0]) for node in nodes)
        q_keys, k_keys = ([self._fingerprints.of(table) for table in fused_tables(node)] for node in nodes)
        if q_layout != k_layout or q_keys != k_keys or q_layout.head_dim != attention.head_dim:
            raise CannotFuseError("q and k are not rotated alike")
        if q_layout.pairs % ALIGNMENT or attention.head_dim % (2 * ALIGNMENT):
            raise CannotFuseError(f"its kernel rotates only multiples of {2 * ALIGNMENT} channels")
        if self._signature.has_axis("axes") or self._signature.having(Role.COS, Role.TABLES):
            raise CannotFuseError("its positions are not a count of the tokens")
        if self._count * q_layout.pairs > MAX_STORED:
            raise CannotFuseError(f"tables of {self._count:,} positions are too large to store")

        tables = []
        for key, table in zip(q_keys, fused_tables(nodes[0]), strict=True):
            if key not in self._tables:
                self._tables[key] = self._at_every_position(table)
            if (rows := self._tables[key]) is None:
                raise CannotFuseError("its frequencies change with the length")
            tables.append(rows)
        operands = [value for node in nodes for value in node.inputs[:1] if value]
        return _InnerRotation(operands, tuple(tables), q_layout.pairing == "adjacent")

    def _at_every_position(self, table: Table) -> np.ndarray | None:
        """Return the table's rows for one long prompt, unless shorter steps get other rows."""
        count = self._count
        fitted = self._signature.fitted
        rows = table.array(self._evaluator.at(Step(fitted(Size(count)))))[0]
        for past in {0, PAST, count // 2, count - 3}:
            for tokens in (1, 3):
                if 0 <= past <= count - tokens:
                    step = Step(fitted(Size(tokens, batch=2)), past=past)
                    if (table.array(self._evaluator.at(step)) != rows[past : step.total]).any():
                        return None
        return np.ascontiguousarray(rows)
