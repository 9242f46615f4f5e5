"""Draws labelled mutants of a base."""

import json
from dataclasses import dataclass, replace
from random import Random

import onnx
from mutation.anatomy import Anatomy
from mutation.blind import BLIND_EDITS
from mutation.editor import Editor, NotApplicableError, examples_of
from mutation.faults import FAULTS, WEIGHT_FAULTS
from mutation.feeding import Feeder, session_of
from mutation.oracle import Label, Oracle
from mutation.respellings import RESPELLINGS

FAULT = "fault"
HARMLESS = "harmless"
HIDDEN_FAULT = "fault+harmless"
BLIND = "blind"
KINDS = {FAULT: 0.25, HARMLESS: 0.25, HIDDEN_FAULT: 0.15, BLIND: 0.35}
# Many blind edits give a file that does not run at all, and a few of those are enough.
SHARE_OF_BROKEN_KEPT = 0.1
ATTEMPTS = 500


@dataclass(frozen=True)
class Mutant:
    kind: str
    description: str
    # A config cannot show a fault that lies in the learned weights alone.
    weights_only: bool = False
    label: Label | None = None


class Mutator:
    """Holds a base, with what is computed once for all of its mutants."""

    def __init__(self, folder):
        self.model = onnx.load(folder / "model.onnx")
        config = json.loads((folder / "config.json").read_text())
        self.feeder = Feeder(self.model, config.get("text_config", config))
        self.oracle = Oracle(self.model, self.feeder)
        self.feeds = self.feeder.example(session_of(self.model))
        self.examples = examples_of(self.model, self.feeds)

    def draw(self, seed, index):
        """Return a mutant and its model. They depend on the base, the seed and the index alone."""
        random = Random(f"{seed}/{index}")
        kind = random.choices(list(KINDS), list(KINDS.values()))[0]
        for _ in range(ATTEMPTS):
            try:
                mutant, model = self.edited(kind, random)
            except NotApplicableError:
                continue
            label = self.oracle.label(model, is_meant_harmless=kind == HARMLESS)
            if not label.is_broken or (kind == BLIND and random.random() < SHARE_OF_BROKEN_KEPT):
                return replace(mutant, label=label), model
        raise NotApplicableError(f"No {kind} edit applies to this base.")

    def edited(self, kind, random):
        editor = Editor(self.model, self.examples, random)
        layer = Anatomy(editor, self.feeder).choose_layer()
        if kind == BLIND:
            edit = random.choice(BLIND_EDITS)
            detail, weights_only = edit(editor, layer)
        else:
            edit = random.choice(RESPELLINGS if kind == HARMLESS else FAULTS)
            detail = edit(editor, layer)
            weights_only = edit in WEIGHT_FAULTS
        mutant = Mutant(kind, f"{edit.__name__} at {layer.name}: {detail}", weights_only)
        if kind == HIDDEN_FAULT:
            return self.respelt(mutant, editor, layer.name)
        return mutant, editor.finish()

    def respelt(self, mutant, first_editor, layer_name):
        model = first_editor.finish()
        try:
            examples = examples_of(model, self.feeds)
        except Exception as error:
            raise NotApplicableError("The fault does not run.") from error
        random = first_editor.random
        for _ in range(ATTEMPTS):
            editor = Editor(model, examples, random, recent=first_editor.made)
            edit = random.choice(RESPELLINGS)
            try:
                detail = edit(editor, Anatomy(editor, self.feeder).choose_layer(layer_name))
            except NotApplicableError:
                continue
            description = f"{mutant.description}; then {edit.__name__}: {detail}"
            return replace(mutant, description=description), editor.finish()
        raise NotApplicableError
