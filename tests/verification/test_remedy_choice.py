"""Which remedy a mismatch gets, from its step and from what was known before."""

import numpy as np
import pytest

from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo
from rope_export.verification.remedies import MASK, SETTINGS, THRESHOLD, Context, remedy

pytestmark = pytest.mark.quick

ENCODER = Signature(())
PAST = TensorInfo("past", Role.PAST, np.dtype(np.float32), ("batch", "past"), (None, None))
DECODER = Signature((PAST,))
PROMPT = Step(Size(9))
ONE_TOKEN = Step(Size(1))


def advice(step, context, suspect=SETTINGS, signature=DECODER):
    return remedy(Scenario("case", (step,), suspect=suspect), step, signature, context)


@pytest.mark.parametrize(
    ("step", "context", "words"),
    [
        (PROMPT, Context.NOTHING, "RoPE's settings or pairing differ"),
        (PROMPT, Context.ROPE_DIFFERS, "Mend the RoPE first"),
        (PROMPT, Context.ROPE_IS_RIGHT, "The RoPE is the model's"),
        (PROMPT, Context.ATTENTION_DIFFERS, "Mend the attention first"),
        (PROMPT, Context.ATTENTION_IS_RIGHT, "Each attention layer is the model's"),
        (ONE_TOKEN, Context.RIGHT_ON_THE_CPU, "this arithmetic or this compiler"),
        (ONE_TOKEN, Context.PART_OF_THE_MODEL, "--rope-only"),
        (ONE_TOKEN, Context.ROPE_DIFFERS, "outside RoPE"),
        (ONE_TOKEN, Context.WEIGHTS_ARE_MATCHED, "weights in the wrong place"),
        # One patch has prefix tokens to be rotated against.
        (Step(Size(1, (1, 1))), Context.NOTHING, "RoPE's settings or pairing differ"),
        (Step(Size(1), past=9), Context.NOTHING, "a cached step is not"),
        (Step(Size(1), past=1), Context.NOTHING, "at export. Or "),
    ],
)
def test_the_remedy_suits_what_is_known(step, context, words):
    assert words in advice(step, context)


@pytest.mark.parametrize("context", [Context.NOTHING, Context.ROPE_DIFFERS, Context.ROPE_IS_RIGHT])
def test_a_fault_of_the_mask_is_not_blamed_on_the_rope(context):
    assert advice(PROMPT, context, MASK, ENCODER) == MASK


def test_a_new_export_is_advised_only_for_a_file_without_a_cache():
    assert "rope-export backbone" in advice(PROMPT, Context.NOTHING, THRESHOLD, ENCODER)
    assert advice(PROMPT, Context.NOTHING, THRESHOLD) == THRESHOLD
