"""Runs a file in onnxruntime as its users would: prompts, padding, cached steps and images."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnxruntime

CONTENT_INPUTS = ("input_ids", "inputs_embeds", "pixel_values")
PAST = re.compile(r"past_key_values\.|input\.cache\.")
# An edit may ask for a tensor of any size, which must fail and not take the machine's memory.
MOST_BYTES = 2**30


class CannotFeedError(Exception):
    """The file has an input or a size that this module does not know."""


@dataclass(frozen=True)
class Text:
    """A prompt, then cached steps. `steps` has the tokens of each call, and `padding` those of each row."""

    steps: tuple
    padding: tuple = (0,)
    side: str = "left"
    # From this token on, each row's positions leap ahead by an amount of its own.
    leap_at: int | None = None

    def mask(self):
        mask = np.ones((len(self.padding), sum(self.steps)), bool)
        for row, count in enumerate(self.padding):
            start = 0 if self.side == "left" else self.steps[0] - count
            mask[row, start : start + count] = False
        return mask

    def positions(self):
        positions = np.maximum(self.mask().cumsum(1) - 1, 0)
        if self.leap_at is not None:
            positions[:, self.leap_at :] += 3 + 20 * np.arange(len(positions))[:, None]
        return positions


@dataclass(frozen=True)
class Images:
    """The sides are counted in patches."""

    batch: int
    height: int
    width: int


@cache
def share_one_arena():
    device = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(device, onnxruntime.OrtArenaCfg(MOST_BYTES, 1, -1, -1))


def session_of(model):
    share_one_arena()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # The graph runs as it is written, so that no label depends on the optimizer.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.use_env_allocators", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def sizes_of(value):
    return [dim.dim_value or None for dim in value.type.tensor_type.shape.dim]


class Feeder:
    """Knows the inputs and outputs of a base, which its mutants share."""

    def __init__(self, model, config):
        self.config = config
        self.inputs = {value.name: value for value in model.graph.input}
        self.pasts = [name for name in self.inputs if PAST.match(name)]
        self.output = model.graph.output[0].name
        self.presents = [value.name for value in model.graph.output[1:]][: len(self.pasts)]
        unknown = set(self.inputs) - {*CONTENT_INPUTS, "attention_mask", "position_ids", *self.pasts}
        if unknown:
            raise CannotFeedError(f"it has the input {min(unknown)}")
        self.content = next(name for name in CONTENT_INPUTS if name in self.inputs)
        self.takes_images = self.content == "pixel_values"
        sizes = sizes_of(self.inputs[self.content])
        if sizes[0] or sizes[2 if self.takes_images else 1]:
            raise CannotFeedError("it has fixed sizes")

    def run(self, session, scenario):
        """Return the first output of every call, with one row for each real token."""
        if self.takes_images:
            output = session.run([self.output], self.image_feeds(scenario))[0]
            return [output.reshape(-1, output.shape[-1])]
        return [rows for _, rows in self.calls(session, scenario, self.tokens(scenario))]

    def ignores_padding(self, session, scenario):
        """Return whether the last row gives the same outputs as it does alone, with no padding."""
        tokens = self.tokens(scenario)
        mask = scenario.mask()
        steps = (scenario.steps[0] - scenario.padding[-1], *scenario.steps[1:])
        alone = self.calls(session, Text(steps), tokens[-1:, mask[-1]])
        for (_, expected), rows in zip(alone, self.run(session, scenario), strict=True):
            if not np.abs(rows[-len(expected) :] - expected).max() < 0.01 * np.abs(expected).max():
                return False
        return True

    def example(self, session):
        """Return the feeds of one call, in which no two axes that matter have the same size."""
        if self.takes_images:
            return self.image_feeds(Images(3, 3, 5))
        scenario = Text((7, 5) if self.pasts else (5,), padding=(0,) if self.pasts else (0, 0, 0))
        *_, (feeds, _) = self.calls(session, scenario, self.tokens(scenario))
        return feeds

    def calls(self, session, scenario, tokens):
        """Yield the feeds of each call and its real tokens' outputs, carrying the file's own cache."""
        mask = scenario.mask()
        positions = scenario.positions()
        pasts = [self.empty_past(name, len(mask)) for name in self.pasts]
        end = 0
        for count in scenario.steps:
            new = slice(end, end + count)
            end += count
            feeds = {self.content: tokens[:, new], "attention_mask": mask[:, :end]}
            feeds["position_ids"] = self.with_position_axes(positions[:, new])
            feeds |= dict(zip(self.pasts, pasts, strict=True))
            feeds = {name: self.typed(name, feeds[name]) for name in self.inputs}
            output, *pasts = session.run([self.output, *self.presents], feeds)
            # Some files give the last token's logits alone.
            is_real = mask[:, new][:, -output.shape[1] :]
            yield feeds, output[is_real]

    def tokens(self, scenario):
        random = np.random.default_rng(0)
        shape = scenario.mask().shape
        if self.content == "inputs_embeds":
            return random.normal(size=(*shape, self.config["hidden_size"]))
        return random.integers(3, self.config["vocab_size"], shape)

    def with_position_axes(self, positions):
        if "position_ids" in self.inputs and len(sizes_of(self.inputs["position_ids"])) == 3:
            return np.stack([positions, positions // 2, positions // 3])
        return positions

    def empty_past(self, name, batch):
        _, heads, _, head_dim = sizes_of(self.inputs[name])
        usual = (
            self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]
        )
        heads = heads or self.config["num_key_value_heads"]
        return np.zeros((batch, heads, 0, head_dim or usual))

    def image_feeds(self, scenario):
        patch = self.config["patch_size"]
        shape = (scenario.batch, 3, scenario.height * patch, scenario.width * patch)
        return {self.content: self.typed(self.content, np.random.default_rng(0).normal(size=shape))}

    def typed(self, name, array):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.inputs[name].type.tensor_type.elem_type)
        return np.ascontiguousarray(array, dtype)
