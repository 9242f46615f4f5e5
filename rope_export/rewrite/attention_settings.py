"""Sets an attention layer's scale, soft cap or window to the model's.

A cut is the part of the graph that one attention layer takes up.
"""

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
from rope_export.rewrite.rewiring import editor_after, redirect, set_input
from rope_export.rewrite.rotations.positions import CannotMendError
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator

# For the operators with no attribute for a window: the inputs of their mask and of their past keys.
MASK_AND_PAST = {"Attention": (3, 4), MULTI_HEAD_ATTENTION: (5, 6)}
# A window that no sequence reaches, and that int32 can still add a position to.
NO_WINDOW = 2**30
# An operator's own scale counts as the layer's whole scale if it is within this share of it.
SCALE_TOLERANCE = 1e-2


@dataclass(frozen=True)
class SettingRepair:
    """Some attention layers of the file, and one setting that is wrong in all of them."""

    # For the report: such as "layers 0 to 31", and what is wrong there.
    where: str
    fault: str
    cuts: Sequence[Cut]
    setting: Setting


class MendAttention(Rewrite):
    work = "Mending attention"

    def __init__(self, workspace: Workspace, repair: SettingRepair, count: int) -> None:
        """Prepare one repair. `count` is the number of positions in range."""
        super().__init__(workspace)
        self._repair = repair
        self._count = count

    def rewrite(self, model: ir.Model) -> None:
        repair = self._repair
        setting = repair.setting
        probes = self.workspace.probes()
        layers = [(cut, attention) for cut in repair.cuts for attention in cut.attentions]
        attentions = [attention for _, attention in layers]

        # Everything is looked up before the graph changes.
        try:
            for attention in attentions:
                self._require_mendable(attention)
            types = {
                attention.node: _type_of_scores(attention, probes, at_softmax=setting.name == "window")
                for attention in attentions
            }
            has_boolean_mask = {node: _has_boolean_mask(node, probes[0]) for node in types}
            constants = self._window_constants(model, probes[0])
        except CannotMendError as error:
            self.observed.left_alone.append(
                f"{repair.where}: the {setting.name} cannot be set, since {error}"
            )
            return

        for (node, index), array in constants.items():
            node.replace_input_with(index, Editor(node).constant(array))
        for cut, attention in layers:
            dtype = types[attention.node]
            match setting.name:
                case "scale":
                    _set_scale(attention, setting, dtype)
                case "softcap":
                    _set_cap(cut, attention, setting.wanted, dtype)
                case "window" if not constants:
                    _set_window(attention, int(setting.wanted or 0), dtype, has_boolean_mask[attention.node])

        NameFixPass()(model)
        self.observed.changed.append(
            f"{repair.where} got the model's {setting.name}. The fault was: {repair.fault}"
        )

    def _require_mendable(self, attention: Attention) -> None:
        name = operator(attention.node)
        setting = self._repair.setting.name
        if name not in ("Softmax", GROUP_QUERY_ATTENTION, *MASK_AND_PAST):
            raise CannotMendError(f"rope-export cannot edit {attention.node.op_type} nodes")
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
        """Return new values for the constants that hold the window, if it is widened outside an operator.

        Another mask can only narrow a window. To widen one, its own number must change.
        """
        cuts = self._repair.cuts
        setting = self._repair.setting
        if not self._widens_window or operator(cuts[0].attentions[0].node) == GROUP_QUERY_ATTENTION:
            return {}

        finder = BoundaryFinder(PartialEvaluator(model, self.file.feeder), self._count)
        file_window = setting.own or 0
        growth = (setting.wanted or NO_WINDOW) - file_window
        constants = {}
        for cut in cuts:
            for boundary in finder.boundaries(cut, ()):
                slot = boundary.slot
                if not slot:
                    continue
                array = probe.value(cut.constants[slot])
                if _holds_window(slot[0], array, file_window):
                    constants[slot] = (array + np.sign(array) * growth).astype(array.dtype)
        if not constants:
            raise CannotMendError("the constant that holds the file's window was not found")
        return constants


def _holds_window(reader: ir.Node, constant: np.ndarray, window: float) -> bool:
    """Tell whether a constant is the window, give or take 1 and its sign, and is not used to divide."""
    if constant.size != 1:
        return False
    return abs(abs(constant.item()) - window) <= 1 and reader.op_type not in ("Div", "Mod")


def _type_of_scores(attention: Attention, probes: Sequence[Evaluation], at_softmax: bool) -> np.dtype:
    probe = probe_that_runs(attention.node, probes)
    value = attention.queries[0]
    if attention.products:
        # Scores are often widened for the softmax.
        value = attention.node.outputs[0] if at_softmax else attention.products[0].outputs[0]
    return ir.DataType(probe.type(value).dtype).numpy()


def _has_boolean_mask(node: ir.Node, probe: Evaluation) -> bool:
    if operator(node) != "Attention":
        return False
    mask_slot, _ = MASK_AND_PAST["Attention"]
    mask = input_at(node, mask_slot)
    return mask is not None and probe.type(mask).dtype == ir.DataType.BOOL


def _set_scale(attention: Attention, setting: Setting, dtype: np.dtype) -> None:
    """Change a fused operator's `scale`, or multiply each product of q and k."""
    assert setting.own is not None and setting.wanted is not None
    node = attention.node
    factor = setting.wanted / setting.own
    if not attention.products:
        stated = node.attributes.get_float("scale", 0.0)
        # The operator may share the scaling with a node ahead of it.
        is_whole = not stated or np.isclose(stated, setting.own, rtol=SCALE_TOLERANCE)
        node.attributes["scale"] = ir.AttrFloat32("scale", setting.wanted if is_whole else stated * factor)
        return

    for product in attention.products:
        editor, uses = editor_after(product.outputs[0])
        redirect(uses, editor.op("Mul", product.outputs[0], np.array(factor, dtype)))


def _set_cap(cut: Cut, attention: Attention, cap: float | None, dtype: np.dtype) -> None:
    """Take the layer's soft cap out, and put in `cap` if there is one."""
    if not attention.products:
        attention.node.attributes["softcap"] = ir.AttrFloat32("softcap", cap or 0.0)
        return

    scores = _remove_cap(cut, attention)
    if cap:
        editor, uses = editor_after(scores)
        limit = np.array(cap, dtype)
        squashed = editor.op("Tanh", editor.op("Div", scores, limit))
        redirect(uses, editor.op("Mul", squashed, limit))


def _remove_cap(cut: Cut, attention: Attention) -> ir.Value:
    """Take out any Tanh, and return the scores where a cap belongs: after the scale, and before the mask."""
    scores = attention.products[-1].outputs[0]
    for node in score_nodes(cut, attention):
        name = operator(node)
        operands = [value for value in node.inputs if value in cut.flow.content]
        is_sum_of_scores = name == "Add" and len(operands) == 2
        if name == "Tanh":
            # The division before it and the product after it then cancel.
            scores = Editor(node).op("Identity", operands[0])
            substitute(node.outputs[0], scores)
        elif is_sum_of_scores or name in ("Mul", "Div", "Reshape", "Identity"):
            scores = node.outputs[0]
        else:
            break
    return scores


def _set_window(attention: Attention, window: int, dtype: np.dtype, is_boolean: bool) -> None:
    """Hide the keys that lie outside the window.

    `is_boolean` says of an operator's mask whether it selects the keys, or is added to the scores.
    """
    node = attention.node
    name = operator(node)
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
    if past := input_at(node, past_slot):
        total = editor.op("Add", total, editor.length(past, -2))
    inside = _inside_window(editor, editor.length(x, -2), total, window)
    inside = editor.op("Unsqueeze", inside, [0, 1])

    mask = input_at(node, mask_slot)
    if mask is None:
        mask = editor.op("Where", inside, np.zeros((), dtype), lowest)
    elif is_boolean:
        mask = editor.op("And", mask, inside)
    else:
        mask = editor.op("Where", inside, mask, lowest)
    set_input(node, mask_slot, mask)


def _inside_window(editor: Editor, tokens: ir.Value, total: ir.Value, window: int) -> ir.Value:
    """Return which keys are in each query's window, as `[tokens, total]`.

    The queries are the last of the keys.
    """
    end = editor.op("Squeeze", total)
    queries = editor.op("Range", editor.op("Sub", end, editor.op("Squeeze", tokens)), end, 1)
    distances = editor.op("Sub", editor.op("Unsqueeze", queries, [1]), editor.op("Range", 0, end, 1))
    return editor.op("Less", distances, window)
