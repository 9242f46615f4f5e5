"""`check` agrees with onnxruntime on edits of right files. scripts/mutate.py does the same at length."""

import pytest
from mutation.bases import exported_bases
from mutation.trials import CRASH, FALSE_ALARM, WRONG_PASS, ask_check, outcome_of, write_mutant

SEED = 0
MUTANTS_OF_EACH_BASE = 14
# These export in under a second. Between them they have a cache, a window, norms and a fused operator.
BASES = ["llama-by-hand", "qwen3-torchscript", "mistral-grouped-query"]


@pytest.mark.parametrize("name", BASES)
def test_check_agrees_with_the_oracle(name, tmp_path):
    [base] = exported_bases(tmp_path, [name])
    unedited = ask_check(base, base / "model.onnx")
    assert unedited.name == "passed", unedited.message

    labels = set()
    misses = []
    first = BASES.index(name) * MUTANTS_OF_EACH_BASE
    for index in range(first, first + MUTANTS_OF_EACH_BASE):
        path = tmp_path / f"{index}.onnx"
        mutant = write_mutant(base, SEED, index, path)
        answer = ask_check(base, path)
        outcome = outcome_of(mutant, answer)
        labels.add(mutant.label.name)
        if outcome in (WRONG_PASS, FALSE_ALARM, CRASH):
            misses.append(
                f"{outcome} on {path}: {mutant.description} ({mutant.label.reason}) {answer.message}"
            )

    assert {"right", "wrong"} <= labels
    assert not misses, "\n".join(misses)
