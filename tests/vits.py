"""A small vision transformer, with each way in which real ones write their RoPE and their outputs."""

from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional

from rope_export import Image

IMAGE = Image(patch_size=4)
Features = namedtuple("Features", ["coarse", "fine"])
FREQUENCIES = 50 ** (-torch.arange(8) / 8)


class RotaryEmbedding(nn.Module):
    def angles(self, positions):
        return positions[:, None] * FREQUENCIES


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def with_complex_numbers(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)


def with_matrices(x, cos, sin):
    matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    return (matrices @ torch.stack(x.chunk(2, -1), -1)[..., None])[..., 0].transpose(-1, -2).flatten(-2)


def with_the_fused_operator(x, cos, sin):
    return torch.onnx.ops.rotary_embedding(x, *(each.expand(x.shape[0], -1, -1) for each in (cos, sin)))


class ViT(nn.Module):
    def __init__(self, tables="function", rotate=halves, scale=1.0, spread=0.25, returns=None, **extras):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Conv2d(3, 32, 4, 4)
        self.rope = RotaryEmbedding()
        self.layers = nn.ModuleList([nn.Linear(32, 96, bias=False) for _ in range(2)])
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=0.2)
            nn.init.normal_(layer.weight[:64], std=spread)
        self.tables = tables
        self.rotate = rotate
        self.scale = scale
        self.returns = returns
        self.extras = extras
        stored = torch.arange(2000.0)[:, None] * FREQUENCIES
        self.cos = nn.Buffer(stored.cos(), persistent=False)
        self.sin = nn.Buffer(stored.sin(), persistent=False)
        self.table = nn.Parameter(torch.randn(1, 32, 3, 3))
        self.eval()

    def cos_and_sin(self, height, width, pixels):
        if self.tables == "stored":
            return self.cos[: height * width], self.sin[: height * width]
        rows = torch.arange(height).float()
        columns = torch.arange(width).float()
        if "positions" in self.extras:
            rows, columns = self.extras["positions"](rows, columns, pixels)
        positions = self.scale * (3 * rows[:, None] + columns).flatten()
        angles = self.rope.angles(positions) if self.tables == "method" else positions[:, None] * FREQUENCIES
        return angles.cos(), angles.sin()

    def forward(self, pixel_values):
        patches = self.embed(pixel_values)
        if patches.dim() == 5:
            patches = patches.mean(2)
        batch, _, height, width = patches.shape
        if self.extras.get("resized"):
            patches = patches + functional.interpolate(self.table, (height, width), mode="bicubic")
        if self.extras.get("pooled"):
            patches = patches + functional.interpolate(functional.avg_pool2d(patches, 2), scale_factor=2.0)
        x = patches.flatten(2).transpose(1, 2)
        maps = []
        cos, sin = self.cos_and_sin(height, width, pixel_values)
        for layer in self.layers:
            q, k, v = layer(functional.layer_norm(x, [32])).view(batch, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(
                self.rotate(q, cos, sin), self.rotate(k, cos, sin), v
            )
            maps.append(x := x + mixed.transpose(1, 2).flatten(2))
        if self.extras.get("sinusoid"):
            x = x + torch.sin(40 * x[:, :1, :1] * torch.linspace(0.1, 1, 32))
        return self.returns(maps) if self.returns else x


def vit_export(
    model, path, outputs=("last_hidden_state",), example=None, dynamic=(0, 2, 3), name="pixel_values"
):
    import warnings

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(2, 3, 16, 24) if example is None else example,),
            path,
            input_names=[name],
            output_names=list(outputs),
            dynamic_axes={name: {axis: f"axis{axis}" for axis in dynamic}},
            opset_version=18,
            dynamo=False,
        )
    return path
