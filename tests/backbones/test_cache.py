"""`backbone --cache`, in a decoding loop that a user would write."""

import numpy as np
import onnxruntime
import pytest
import torch
from small_models import folder_of, model_of
from support import needs, tool_runs

import rope_export
from rope_export import RequestError


def decode(file, prompt, steps, past=None):
    """Each step's logits for the tokens of `prompt`. With a fixed `past`, the cache is padded on the left."""
    session = onnxruntime.InferenceSession(file)
    cache = {
        each.name: np.zeros((1, each.shape[1], past or 0, each.shape[3]), np.float32)
        for each in session.get_inputs()[3:]
    }
    seen = 0
    for count in steps:
        mask = np.arange(-(past or seen), count) >= -seen
        feeds = {"input_ids": prompt[:, seen : seen + count], "attention_mask": mask[None].astype(np.int64)}
        feeds["position_ids"] = np.arange(seen, seen := seen + count)[None]
        logits, *presents = session.run(None, feeds | cache)
        cache = {name: x[:, :, -(past or seen) :] for name, x in zip(cache, presents, strict=True)}
        yield logits


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("name", "steps", "past"),
    [
        ("dynamic", [45, 1, 1, 1, 1, 5], None),
        ("longrope", [38, 1, 1, 1, 3], None),
        ("gemma3", [6, 1, 1, 1, 7, 1], None),
        ("llama", [2] * 6, 10),
    ],
)
def test_steps_match_transformers(name, steps, past, tmp_path):
    sizes = {"length": steps[0], "past": past} if past else {}
    rope_export.backbone(
        folder_of(name, tmp_path), tmp_path / "m.onnx", random_weights=True, cache=True, **sizes
    ).raise_for_failure()
    model = model_of(name, tmp_path, logits=True)
    prompt = torch.randint(3, 100, (1, sum(steps)))
    cache = None
    actual = decode(tmp_path / "m.onnx", prompt.numpy(), steps, past)
    for ids, logits in zip(prompt.split(steps, 1), actual, strict=True):
        expected = model(ids, cache=cache, use_cache=True)
        cache = expected.cache
        np.testing.assert_allclose(logits, expected.logits.detach(), atol=2e-4)


@needs("qnn")
def test_a_fixed_decoder_on_the_emulator(tmp_path):
    report = rope_export.backbone(folder_of("llama", tmp_path), cache=True, length=1, past=7, target="qnn")
    report.raise_for_failure()
    assert ("qnn", "ran") in tool_runs(report)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"past": 4, "length": 1}, "Add --cache"),
        ("llama", {"cache": True, "length": 4}, "Add --past"),
        ("llama", {"cache": True, "target": "qnn"}, "--length N and --past N"),
        ("modernbert", {"cache": True}, "is none"),
    ],
)
def test_refusals(name, options, message, tmp_path):
    with pytest.raises(RequestError, match=message):
        rope_export.backbone(folder_of(name, tmp_path), **options)
