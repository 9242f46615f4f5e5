"""A right rotation in a wrong place: on some heads, on other tokens, or at the wrong side of the cache."""

import warnings

import numpy as np
import pytest
import torch
from net_reference import Net, spec_file
from onnxruntime.quantization import quantize_dynamic
from support import codes_of, run
from torch import cat

from rope_export import check

pytestmark = pytest.mark.quick

HEADS = 2
HEAD_DIM = 16
FREQUENCIES = 1e4 ** (-torch.arange(8) / 8)


def rope(x, start):
    angles = (torch.arange(x.shape[2]) + start)[:, None] * FREQUENCIES
    a, b = x.chunk(2, -1)
    return cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def assigned(x, start):
    angles = (torch.arange(x.shape[2]) + start)[:, None] * FREQUENCIES
    out = torch.empty_like(x)
    out[..., :8] = x[..., :8] * angles.cos() - x[..., 8:] * angles.sin()
    out[..., 8:] = x[..., 8:] * angles.cos() + x[..., :8] * angles.sin()
    return out


def without_neg(x, start):
    angles = (torch.arange(x.shape[2]) + start)[:, None] * FREQUENCIES.repeat(2)
    return x * angles.cos() + cat([0 - x[..., 8:], x[..., :8]], -1) * angles.sin()


def reshaped(x, start):
    batch, _, tokens, _ = x.shape
    return rope(x.transpose(1, 2).reshape(x.shape), start).reshape(batch, tokens, HEADS, -1).transpose(1, 2)


def packed(q, k, v, start, count):
    whole = cat([q, k, v], 1)
    return cat([rope(whole[:, : count * HEADS], start), whole[:, count * HEADS :]], 1).split(HEADS, 1)


def on_both(rotate):
    return lambda q, k, v, start: (rotate(q, start), rotate(k, start), v)


def as_it_is(keys, _):
    return keys, keys


def lazily(q, k, v, start):
    return rope(q, start), k, v


# Whether it is right, what happens before the cache, and how the keys for attention and the present are made.
LAYERS = {
    "usual": (True, on_both(rope), as_it_is),
    "assigned to slices": (True, on_both(assigned), as_it_is),
    "zero minus": (True, on_both(without_neg), as_it_is),
    "packed": (True, lambda *each: packed(*each, 2), as_it_is),
    "rotated on the way out": (True, lazily, lambda keys, _: (rope(keys, 0), keys)),
    "packed, k missed": (False, lambda *each: packed(*each, 1), as_it_is),
    "packed, v too": (False, lambda *each: packed(*each, 3), as_it_is),
    "one head": (
        False,
        on_both(lambda x, start: cat([rope(x[:, :1], start), x[:, 1:]], 1)),
        as_it_is,
    ),
    "half kept": (
        False,
        on_both(lambda x, start: cat([rope(x, start)[..., :8], x[..., 8:]], -1)),
        as_it_is,
    ),
    "added": (False, on_both(lambda x, start: x + rope(x, start)), as_it_is),
    "reshaped": (False, on_both(reshaped), as_it_is),
    "rotated again": (False, lazily, lambda keys, _: (rope(keys, 0),) * 2),
    "stored unrotated": (False, on_both(rope), lambda keys, unrotated: (keys, unrotated)),
}


class Decoder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(11, 32)
        self.qkv = torch.nn.Linear(32, 96)
        _, self.before, self.after = LAYERS[name]

    def forward(self, ids, past_keys, past_values):
        q, new, v = self.qkv(self.embed(ids)).view(*ids.shape, 3, HEADS, HEAD_DIM).permute(2, 0, 3, 1, 4)
        q, k, v = self.before(q, new, v, past_keys.shape[2])
        keys, present = self.after(cat([past_keys, k], 2), cat([past_keys, new], 2))
        values = cat([past_values, v], 2)
        return ((q @ keys.transpose(2, 3)).softmax(-1) @ values).transpose(1, 2).flatten(2), present, values


def exported(name, path):
    pasts = ["past_key_values.0.key", "past_key_values.0.value"]
    cache = torch.zeros(2, HEADS, 5, HEAD_DIM)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Decoder(name),
            (torch.ones(2, 3, dtype=torch.int64), cache, cache.clone()),
            path,
            input_names=["input_ids", *pasts],
            output_names=["hidden", "present.0.key", "present.0.value"],
            dynamic_axes={"input_ids": {0: "b", 1: "t"}} | {each: {0: "b", 2: "past"} for each in pasts},
            opset_version=18,
            dynamo=False,
        )
    return path


def last_of_three_steps(path):
    past = [np.zeros((1, HEADS, 0, HEAD_DIM), np.float32)] * 2
    for ids in ([1, 2, 3], [4, 5], [6, 7]):
        feeds = dict(zip(["past_key_values.0.key", "past_key_values.0.value"], past, strict=True))
        hidden, *past = run(path, input_ids=np.array([ids]), **feeds)
    return hidden


@pytest.mark.parametrize("name", LAYERS)
def test_a_file_passes_if_it_computes_the_same(name, tmp_path):
    file = exported(name, tmp_path / "m.onnx")
    spec = tmp_path / "spec.toml"
    is_right = LAYERS[name][0]
    usual = last_of_three_steps(exported("usual", tmp_path / "usual.onnx"))
    assert np.allclose(last_of_three_steps(file), usual, atol=1e-5) == is_right
    quantize_dynamic(file, tmp_path / "int8.onnx")
    for each in (file, tmp_path / "int8.onnx"):
        report = check(each, against=spec_file(Net(), spec), rope_only=True, target="onnxruntime")
        assert report.passed == is_right, codes_of(report)
        assert is_right or "rope-layers" in codes_of(report)
