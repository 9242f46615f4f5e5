"""Labels a mutant by running it beside its base. It uses nothing of rope_export."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
from mutation.feeding import CannotFeedError, Images, Text, session_of

LONGEST_RUN = 2048
# The largest difference that is rounding, and the smallest that is clearly a fault.
FP32_LIMITS = 3e-5, 1e-2
FP16_LIMITS = 5e-3, 1e-1
IMAGES = [
    Images(2, 3, 5),
    Images(1, 4, 4),
    Images(3, 7, 2),
    Images(1, 1, 1),
    Images(1, 14, 14),
    Images(1, 30, 36),
    Images(1, 256, 2),
    Images(1, 2, 256),
]


@dataclass(frozen=True)
class Label:
    # One of "right", "wrong" and "unclear".
    name: str
    reason: str
    # It fails to load, or on the first run.
    is_broken: bool = False


def context_of(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    stretched = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)
    return int(max(config.get("max_position_embeddings", LONGEST_RUN), stretched))


def promised_positions(model):
    """Return the number of positions that a file's metadata says it takes, or 0."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return json.loads(metadata.get("rope_export.valid_range", "{}")).get("max_position", -1) + 1


def thresholds_of(config):
    """Return the lengths at which the model's frequencies may change."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    lengths = (each.get("original_max_position_embeddings") for each in (config, rope))
    return sorted(set(filter(None, lengths)))


def text_scenarios(length, thresholds, has_cache, has_mask):
    """The cheapest come first, because most faults show at once."""

    def text(prompt, *steps, **options):
        return Text((prompt, *steps) if has_cache else (prompt,), **options)

    scenarios = [
        text(13, 1, 1, padding=(0, 0)),
        text(1, 1, 2),
        text(2, 5, 1, 3),
        text(6, 4, padding=(0, 0, 0)),
    ]
    if has_mask:
        scenarios.append(text(11, 1, 1, padding=(0, 1, 4)))
        scenarios.append(text(50, 3, 1, padding=(2, 31)))
        scenarios.append(text(11, padding=(0, 1, 4), side="right"))
        scenarios.append(text(50, 1, 1, padding=(0, 31), side="right"))
        scenarios.append(text(min(300, length - 2), 1, padding=(0, 9)))
    # RoPE hides a shift of a whole row, so only a leap shows whether each row's positions are read.
    scenarios.append(Text((7, 1, 4) if has_cache else (12,), padding=(0, 0), leap_at=7))
    scenarios.append(text(70, 1, 60, 1))
    scenarios.append(text(260, 1, padding=(0, 0)))
    for threshold in (each for each in thresholds if each + 2 < length):
        scenarios += [text(threshold - 1, 1, 1), text(threshold), text(threshold + 1)]
    scenarios.append(text(length - 6, 1, 4, 1) if has_cache else text(length))
    return scenarios


def difference(expected, actual):
    """Return the largest relative error of any one token, so that a fault at one position is not diluted."""
    if expected.shape != actual.shape or not np.isfinite(actual).all():
        return np.inf
    expected = expected.astype(np.float64)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(errors.max(initial=0))


class Oracle:
    def __init__(self, model, feeder):
        self.feeder = feeder
        context = context_of(feeder.config)
        self.length = min(context, LONGEST_RUN)
        self.expected = self.results_of_base(session_of(model))
        is_fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
        self.rounding, self.clear_fault = FP16_LIMITS if is_fp16 else FP32_LIMITS
        longest_output = max(len(outputs[0]) for outputs in self.expected.values())
        shows_every_token = longest_output > self.length // 2
        # A file that promises more positions than the model has can be wrong at those too.
        reach = max(context, promised_positions(model))
        self.sees_every_fault = shows_every_token and reach <= LONGEST_RUN and not is_fp16

    def results_of_base(self, session):
        feeder = self.feeder
        scenarios = IMAGES
        if not feeder.takes_images:
            has_mask = "attention_mask" in feeder.inputs
            scenarios = text_scenarios(
                self.length, thresholds_of(feeder.config), bool(feeder.pasts), has_mask
            )
        results = {}
        for scenario in scenarios:
            is_padded = isinstance(scenario, Text) and any(scenario.padding)
            try:
                if not is_padded or feeder.ignores_padding(session, scenario):
                    results[scenario] = feeder.run(session, scenario)
            except Exception as error:
                # A base may refuse a scenario, as GroupQueryAttention does some batches, but not the longest.
                if scenario is scenarios[-1]:
                    raise CannotFeedError(f"it fails on {scenario}: {error}") from error
        return results

    def label(self, mutant, is_meant_harmless):
        largest = 0.0
        completed = 0
        try:
            session = session_of(mutant)
            for scenario, outputs in self.expected.items():
                largest = max(largest, *map(difference, outputs, self.feeder.run(session, scenario)))
                if largest >= self.clear_fault:
                    return Label("wrong", f"differs by {largest:.2g} on {scenario}")
                completed += 1
        except Exception as error:
            # onnxruntime's exceptions share no base class but this one.
            return Label("wrong", f"fails after {completed} scenarios: {str(error)[-160:]}", completed == 0)
        if largest > self.rounding:
            return Label("unclear", f"differs by {largest:.2g}")
        if not is_meant_harmless and not self.sees_every_fault:
            return Label("unclear", "no difference, but this base could hide one")
        return Label("right", f"differs by at most {largest:.2g}")
