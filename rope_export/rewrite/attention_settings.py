"""Sets an attention layer's scale, soft cap or window to the model's."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.detect.attention.boundaries import BoundaryFinder
from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.attention.scores import Setting, score_nodes
from rope_export.detect.attention.search import Attention
from rope_export.detect.probes import probe_that_runs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION, MULTI_HEAD_ATTENTION
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.rotations.positions import CannotMendError
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator

# For the operators with no attribute for a window: the inputs of their mask and of their past keys.
MASK_AND_PAST = {"Attention": (3, 4), MULTI_HEAD_ATTENTION: (5, 6)}
# A window that no sequence reaches, and that int32 can still add a position to.
NO_WINDOW = 2**30


@dataclass(frozen=True)
class SettingRepair:
    # For the report: such as "layers 0 to 31", and what is wrong there.
    where: str
    fault: str
    cuts: Sequence[Cut]
    setting: Setting


class MendAttention(Rewrite):
    work = "Mending attention"

    def __init__(self, workspace: Workspace, repair: SettingRepair, count: int) -> None:
        """`count` is the number of positions in range."""
        super().__init__(workspace)
        self._repair = repair
        self._count = count

    def rewrite(self, model: ir.Model) -> None:
        repair = self._repair
        probes = self.workspace.probes()
        pairs = [(cut, each) for cut in repair.cuts for each in cut.attentions]
        try:
            for _, attention in pairs:
                self._require_mendable(attention)
            # Everything is looked up before the graph changes.
            types = {
                each.node: _type_of_scores(each, probes, repair.setting.name == "window") for _, each in pairs
            }
            boolean = {each.node for _, each in pairs if _has_boolean_mask(each.node, probes[0])}
            constants = self._window_constants(model, probes[0])
        except CannotMendError as error:
            self.observed.left_alone.append(
                f"{repair.where}: the {repair.setting.name} cannot be set, since {error}"
            )
            return
        for (node, index), array in constants.items():
            node.replace_input_with(index, Editor(node).constant(array))
        for cut, attention in pairs:
            match repair.setting.name:
                case "scale":
                    _set_scale(attention, repair.setting, types[attention.node])
                case "softcap":
                    _set_cap(cut, attention, repair.setting.wanted, types[attention.node])
                case "window" if not constants:
                    window = int(repair.setting.wanted or 0)
                    _set_window(attention, window, types[attention.node], attention.node in boolean)
        NameFixPass()(model)
        self.observed.changed.append(
            f"{repair.where} got the model's {repair.setting.name}. The fault was: {repair.fault}"
        )

    def _require_mendable(self, attention: Attention) -> None:
        name = operator(attention.node)
        setting = self._repair.setting.name
        if name not in ("Softmax", GROUP_QUERY_ATTENTION, *MASK_AND_PAST):
            raise CannotMendError(f"its {attention.node.op_type} is not edited here")
        if (name, setting) == (MULTI_HEAD_ATTENTION, "softcap"):
            raise CannotMendError("MultiHeadAttention has none")
        is_in_place = self.file.signature.cache_layout == "written in place"
        if setting == "window" and is_in_place and name != GROUP_QUERY_ATTENTION and not self._widens_window:
            raise CannotMendError("the slots of its cache do not say how old a key is")

    @property
    def _widens_window(self) -> bool:
        setting = self._repair.setting
        return setting.name == "window" and (setting.own or NO_WINDOW) < (setting.wanted or NO_WINDOW)

    def _window_constants(self, model: ir.Model, probe: Evaluation) -> dict[Slot, np.ndarray]:
        """A further mask can only narrow a window. To widen one, its own number must change."""
        cuts = self._repair.cuts
        setting = self._repair.setting
        if not self._widens_window or operator(cuts[0].attentions[0].node) == GROUP_QUERY_ATTENTION:
            return {}
        finder = BoundaryFinder(PartialEvaluator(model, self.file.feeder), self._count)
        own = setting.own or 0
        constants = {}
        for cut in cuts:
            for slot in (boundary.slot for boundary in finder.boundaries(cut, ()) if boundary.slot):
                array = probe.value(cut.constants[slot])
                if (
                    array.size == 1
                    and abs(abs(array.item()) - own) <= 1
                    and slot[0].op_type not in ("Div", "Mod")
                ):
                    constants[slot] = (array + np.sign(array) * ((setting.wanted or NO_WINDOW) - own)).astype(
                        array.dtype
                    )
        if not constants:
            raise CannotMendError("the number that its own window comes from was not found")
        return constants


def _type_of_scores(attention: Attention, probes: Sequence[Evaluation], at_softmax: bool) -> np.dtype:
    probe = probe_that_runs(attention.node, probes)
    value = attention.queries[0]
    if attention.products:
        # Scores are often widened for the softmax.
        value = attention.node.outputs[0] if at_softmax else attention.products[0].outputs[0]
    return ir.DataType(probe.type(value).dtype).numpy()


def _has_boolean_mask(node: ir.Node, probe: Evaluation) -> bool:
    mask = input_at(node, MASK_AND_PAST["Attention"][0]) if operator(node) == "Attention" else None
    return mask is not None and probe.type(mask).dtype == ir.DataType.BOOL


def _insert_after(value: ir.Value) -> tuple[Editor, list[Slot]]:
    """Return an editor for nodes that change a value, and the readers that must then get their result."""
    node = value.producer()
    assert node is not None
    return Editor(node, after=True), [(reader, index) for reader, index in value.uses()]


def _set_scale(attention: Attention, setting: Setting, dtype: np.dtype) -> None:
    assert setting.own is not None and setting.wanted is not None
    node = attention.node
    factor = setting.wanted / setting.own
    if not attention.products:
        own = node.attributes.get_float("scale", 0.0)
        # The operator may share the scaling with a node ahead of it.
        is_whole = not own or np.isclose(own, setting.own, rtol=1e-2)
        node.attributes["scale"] = ir.AttrFloat32("scale", setting.wanted if is_whole else own * factor)
    for product in attention.products:
        editor, readers = _insert_after(product.outputs[0])
        scaled = editor.op("Mul", product.outputs[0], np.array(factor, dtype))
        for reader, index in readers:
            reader.replace_input_with(index, scaled)


def _set_cap(cut: Cut, attention: Attention, cap: float | None, dtype: np.dtype) -> None:
    if not attention.products:
        attention.node.attributes["softcap"] = ir.AttrFloat32("softcap", cap or 0.0)
        return
    scores = attention.products[-1].outputs[0]
    for node in score_nodes(cut, attention):
        operands = [value for value in node.inputs if value in cut.flow.content]
        is_scale = operator(node) in ("Mul", "Div") or (operator(node) == "Add" and len(operands) == 2)
        # The cap comes after the scale, and before the mask.
        if not (is_scale or operator(node) in ("Reshape", "Identity", "Tanh")):
            break
        scores = node.outputs[0]
        if operator(node) == "Tanh":
            # The division before it and the product after it then cancel.
            scores = Editor(node).op("Identity", operands[0])
            substitute(node.outputs[0], scores)
    if cap:
        editor, readers = _insert_after(scores)
        limit = np.array(cap, dtype)
        capped = editor.op("Mul", editor.op("Tanh", editor.op("Div", scores, limit)), limit)
        for reader, index in readers:
            reader.replace_input_with(index, capped)


def _set_window(attention: Attention, window: int, dtype: np.dtype, is_boolean: bool) -> None:
    """`is_boolean` says of an operator's mask whether it selects the keys, or is added to the scores."""
    node = attention.node
    name = operator(attention.node)
    editor = Editor(node)
    x = node.inputs[0]
    assert x is not None
    if name == GROUP_QUERY_ATTENTION:
        node.attributes["local_window_size"] = ir.AttrInt64("local_window_size", window or -1)
        return
    lowest = np.array(ml_dtypes.finfo(dtype).min, dtype)
    if name == "Softmax":
        inside = _inside_window(editor, editor.length(x, -2), editor.length(x, -1), window)
        node.replace_input_with(0, editor.op("Where", inside, x, lowest))
        return
    mask_slot, past_slot = MASK_AND_PAST[name]
    total = editor.length(attention.keys[0], -2)
    mask = input_at(node, mask_slot)
    if past := input_at(node, past_slot):
        total = editor.op("Add", total, editor.length(past, -2))
    inside = editor.op("Unsqueeze", _inside_window(editor, editor.length(x, -2), total, window), [0, 1])
    if mask is not None and is_boolean:
        mask = editor.op("And", mask, inside)
    else:
        mask = editor.op("Where", inside, np.zeros((), dtype) if mask is None else mask, lowest)
    node.resize_inputs(max(len(node.inputs), mask_slot + 1))
    node.replace_input_with(mask_slot, mask)


def _inside_window(editor: Editor, tokens: ir.Value, total: ir.Value, window: int) -> ir.Value:
    """Return `[tokens, total]`. The queries are the last of the keys."""
    end = editor.op("Squeeze", total)
    queries = editor.op("Range", editor.op("Sub", end, editor.op("Squeeze", tokens)), end, 1)
    distances = editor.op("Sub", editor.op("Unsqueeze", queries, [1]), editor.op("Range", 0, end, 1))
    return editor.op("Less", distances, window)
