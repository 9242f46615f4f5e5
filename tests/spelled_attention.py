"""One transformer block whose attention and norms can be spelt in many ways, and given traps."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from support import run_as_declared
from torch import nn

HEADS = 4
HEAD_DIM = 8
WIDTH = HEADS * HEAD_DIM


@dataclass(frozen=True)
class Spelling:
    key_heads: int = HEADS
    # separate, joined or by head.
    projections: str = "separate"
    # expand, tile or broadcast.
    repeat: str = "expand"
    # q, both, scores or sdpa.
    scale: str = "scores"
    # none, padding, causal, both or window.
    mask: str = "none"
    # add or fill.
    masking: str = "add"
    cap: float | None = None
    # rms, divided or layer.
    norm: str = "rms"
    trap: str = ""


class Block(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        torch.manual_seed(0)
        self.spelling = spelling
        widths = WIDTH, spelling.key_heads * HEAD_DIM, spelling.key_heads * HEAD_DIM
        self.widths = widths
        self.embedding = nn.Embedding(50, WIDTH)
        self.parts = nn.ModuleList(nn.Linear(WIDTH, width) for width in widths)
        self.joined = nn.Linear(WIDTH, sum(widths))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(1 + torch.rand(WIDTH))
        self.layer_scale = nn.Parameter(torch.randn(WIDTH))

    def normed(self, x):
        if self.spelling.norm == "layer":
            x = x - x.mean(-1, keepdim=True)
        if self.spelling.norm == "divided":
            return x / ((x * x).mean(-1, keepdim=True) + 0.1).sqrt() * self.gain
        return self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))

    def heads(self, x):
        batch, tokens, _ = x.shape
        if self.spelling.projections == "by head" and self.spelling.key_heads == HEADS:
            return self.joined(x).view(batch, tokens, HEADS, -1).transpose(1, 2).chunk(3, -1)
        joined = self.spelling.projections == "joined"
        parts = self.joined(x).split(self.widths, -1) if joined else [part(x) for part in self.parts]
        return [part.reshape(batch, tokens, -1, HEAD_DIM).transpose(1, 2) for part in parts]

    def repeated(self, x):
        batch, count, tokens, _ = x.shape
        times = HEADS // self.spelling.key_heads
        if self.spelling.trap == "heads are tiled":
            return torch.cat([x] * times, 1)
        if self.spelling.repeat == "broadcast" and self.spelling.key_heads == 1:
            return x
        x = x[:, :, None]
        x = x.repeat(1, 1, times, 1, 1) if self.spelling.repeat == "tile" else x.expand(-1, -1, times, -1, -1)
        return x.reshape(batch, count * times, tokens, HEAD_DIM)

    def visible(self, mask, tokens):
        index = torch.arange(tokens)
        back = index[:, None] - index
        real = mask[:, None, None] > 0
        if self.spelling.trap == "a far window":
            return real & (back < 300)
        if self.spelling.trap == "a curved window":
            return (back >= 0) & ((back.abs() + 1.0).log() < 5.5)
        if self.spelling.trap == "a switch at one length":
            return (back >= 0) | (torch.ones(()) * tokens == 700)
        kinds = {"padding": real, "causal": back >= 0, "both": real & (back >= 0)}
        kinds["window"] = real & (back >= 0) & (back < 5)
        return kinds.get(self.spelling.mask)

    def attention(self, q, k, v, visible):
        spelling = self.spelling
        if spelling.trap == "keys are cut":
            k = k[:, :, -300:]
            v = v[:, :, -300:]
        if spelling.trap == "the scale grows":
            q = q * (torch.ones(()) * q.shape[2]).log().div(5.5).clamp(min=1)
        if spelling.scale == "sdpa" and not spelling.cap:
            return nn.functional.scaled_dot_product_attention(q, k, v, visible)
        q = q * {"q": 0.8, "both": 0.9}.get(spelling.scale, 1)
        scores = q @ (k * 0.9 if spelling.scale == "both" else k).transpose(2, 3)
        scores = scores / 1.3 if spelling.scale == "scores" else scores
        if spelling.cap:
            scores = spelling.cap * (scores / spelling.cap).tanh()
        if visible is not None and spelling.masking == "fill":
            scores = scores.masked_fill(~visible, -1e9)
        elif visible is not None:
            scores = scores + torch.where(visible, 0.0, -1e9)
        weights = scores.softmax(-1)
        return (weights * weights if spelling.trap == "weights are squared" else weights) @ v

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids)
        if self.spelling.trap == "blocks":
            padded = nn.functional.pad(self.normed(x), (0, 0, 0, -x.shape[1] % 256))
            q, k, v = (part(padded).reshape(-1, 256, HEADS, HEAD_DIM).transpose(1, 2) for part in self.parts)
            result = self.attention(q, k, v, None).transpose(1, 2).reshape(padded.shape)
            return x + self.out(result)[:, : x.shape[1]]
        q, k, v = self.heads(self.normed(x))
        result = self.attention(
            q, self.repeated(k), self.repeated(v), self.visible(attention_mask, x.shape[1])
        )
        y = x + self.out(result.transpose(1, 2).flatten(2)) * self.layer_scale
        return y - y.mean(1, keepdim=True) if self.spelling.trap == "padding is pooled" else y


def block_export(block, path, opset=17):
    ones = torch.ones(2, 5, dtype=torch.int64)
    names = ["input_ids", "attention_mask"]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            block.eval(),
            (ones, ones.clone()),
            path,
            input_names=names,
            output_names=["y"],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=opset,
            dynamo=False,
        )
    return path


def assert_gives_the_block(file, block, tokens=23):
    """Run both on a batch that is padded on the left, inside and on the right."""
    ids = torch.from_numpy(np.random.default_rng(0).integers(50, size=(3, tokens)))
    mask = torch.ones_like(ids)
    mask[0, :4] = mask[1, 6:9] = mask[2, -3:] = 0
    [actual] = run_as_declared(file, input_ids=ids, attention_mask=mask)
    expected = block.double()(ids, mask).detach().numpy()
    block.float()
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[mask == 1], expected[mask == 1], atol=2e-5)
