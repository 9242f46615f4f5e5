"""Chooses the remedy for a mismatch in a file's outputs, from the first scenario that shows it."""

from enum import Enum, auto

from rope_export.core.scenarios import Scenario, Step
from rope_export.onnx_files.interface.signature import Signature

SETTINGS = "RoPE's settings or pairing differ from the model's, or a size was baked in at export."
CACHE = (
    "The prompt is right and a cached step is not. Positions must follow on from the past, and each present "
    "must hold its keys in the form in which the past is read."
)
RECYCLING = (
    "The file goes on once its cache is full, and no longer attends to the tokens that the model does. "
    "If you never go so far, say where you stop with --max-position."
)
MASK = "The file does not heed its attention mask as the model does."
POSITIONS = "The file does not heed each row and axis of its positions."
FAR = "Its positions wrap, stop or are rounded, or its slow frequencies differ from the model's."
THRESHOLD = "The RoPE's threshold was frozen at export, or lies elsewhere."
WINDOW = "The file does not limit attention to the model's window."
REMAINDER = "The grid must count whole patches, and the file counts the pixels past the last one too."
BRANCH = (
    "The model branches in Python on a size, and a trace holds one branch. Select with torch.where, "
    "or say where you stop with --max-position."
)
NOT_ROPE = (
    "One token has no other to be rotated against, so the fault lies outside RoPE. Check that the file has "
    "this model's weights and settings."
)
MISPLACED_WEIGHTS = (
    "Each quantized weight is one of the model's, and the file is wrong even without rounding. Look for "
    "weights in the wrong place, or for a setting outside RoPE."
)
OTHER_OUTPUT = "Check that this is the file's model. For another output, wrap it in file.py:function."
EXPORT_AGAIN = "The file alone cannot mend this: export the model again with `rope-export backbone`."
OUTSIDE_ROPE = (
    "The RoPE is the model's, so the fault lies elsewhere: in a sliding window, in the mask, in the place "
    "of a norm, or in weights that were reordered for another pairing."
)
DEVICE = (
    "The file is right on the CPU, so the cause is this arithmetic or this compiler. "
    "`rope-export fix` with the target gives it the forms that are known to hold there."
)
ONLY_A_PART = (
    "The file has only some of the model's layers, and its outputs were compared with the whole model's. "
    "If it is one part of a split model, pass --rope-only, or give that part as file.py:function."
)
FROM_ROPE = "Mend the RoPE first: the findings above say how it differs."
FROM_ATTENTION = "Mend the attention first: the findings above say how it differs."
OUTSIDE_ATTENTION = (
    "Each attention layer is the model's, so the fault lies in the weights, or outside attention."
)
# These faults go away when `backbone` patches the model and exports it again.
MENDED_BY_BACKBONE = (SETTINGS, FAR, THRESHOLD, REMAINDER)


class Context(Enum):
    """What was known about the file before its outputs were compared."""

    NOTHING = auto()
    ROPE_IS_RIGHT = auto()
    ROPE_DIFFERS = auto()
    ATTENTION_IS_RIGHT = auto()
    ATTENTION_DIFFERS = auto()
    RIGHT_ON_THE_CPU = auto()
    # The file's quantized weights were each matched with one of the model's, and replaced by that.
    WEIGHTS_ARE_MATCHED = auto()
    PART_OF_THE_MODEL = auto()


def remedy(scenario: Scenario, step: Step, signature: Signature, context: Context) -> str:
    """Return the remedy for a mismatch.

    Args:
        scenario: The first scenario that shows it. Its `suspect` is the remedy unless more is known.
        step: The step of that scenario at which the outputs are wrong.
        signature: The file's inputs and outputs.
        context: What was known about the file beforehand.
    """
    if context is Context.RIGHT_ON_THE_CPU:
        return DEVICE
    if context is Context.PART_OF_THE_MODEL:
        return ONLY_A_PART
    if context is Context.ATTENTION_DIFFERS:
        return FROM_ATTENTION
    if context is Context.ATTENTION_IS_RIGHT and step.total > 1 and scenario.suspect == SETTINGS:
        return OUTSIDE_ATTENTION

    if step.total == 1 and not step.size.grid:
        return MISPLACED_WEIGHTS if context is Context.WEIGHTS_ARE_MATCHED else NOT_ROPE
    if step.past > 1 and scenario.suspect == SETTINGS:
        return CACHE
    if scenario.suspect not in MENDED_BY_BACKBONE:
        return scenario.suspect

    if context is Context.ROPE_DIFFERS:
        return FROM_ROPE
    if context is not Context.NOTHING:
        return OUTSIDE_ROPE
    if step.past and scenario.suspect == SETTINGS:
        # With one token a step, no prompt can have shown the settings to be right.
        return f"{SETTINGS} Or the presents do not continue the pasts."
    return scenario.suspect if signature.decodes else f"{scenario.suspect} {EXPORT_AGAIN}"
