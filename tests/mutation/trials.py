"""One trial: write a labelled mutant, have `check` judge it, and compare the two."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cache

import onnx
from mutation.mutants import Mutator

import rope_export

WRONG_PASS = "wrong pass"
WEIGHTS_PASS = "weights only"
FALSE_ALARM = "false alarm"
CRASH = "crash"
AGREED = "agreed"
UNCLEAR = "unclear"


@dataclass(frozen=True)
class Answer:
    # One of "passed", "failed" and "crashed". A refusal counts as a failure.
    name: str
    message: str = ""


mutator_of = cache(Mutator)


def write_mutant(base, seed, index, path):
    mutant, model = mutator_of(base).draw(seed, index)
    onnx.save(model, path)
    return mutant


def ask_check(base, path):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(base / "config.json", folder)
        try:
            report = rope_export.check(path, against=folder, rope_only=True, target="onnxruntime")
        except rope_export.RequestError as error:
            return Answer("failed", f"refused: {error}")
        except Exception as error:
            return Answer("crashed", repr(error))
    errors = [
        f"{finding.code}: {finding.message}" for finding in report.findings if finding.severity == "error"
    ]
    return Answer("passed" if report.passed else "failed", "; ".join(errors))


def outcome_of(mutant, answer):
    if answer.name == "crashed":
        return CRASH
    if mutant.label.name == "unclear":
        return UNCLEAR
    if mutant.label.name == "right":
        return AGREED if answer.name == "passed" else FALSE_ALARM
    if answer.name == "failed":
        return AGREED
    return WEIGHTS_PASS if mutant.weights_only else WRONG_PASS
