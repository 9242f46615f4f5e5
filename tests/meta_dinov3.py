"""DINOv3 as its paper describes it, under the names of Meta's checkpoints."""

import math

import torch
from torch import nn
from torch.nn import functional

PATCH = 4
REGISTERS = 2
WIDTH = 32
HEADS = 2


class Rope(nn.Module):
    normalize_coords = "separate"
    shift_coords = jitter_coords = rescale_coords = None
    D_head = WIDTH // HEADS

    def __init__(self):
        super().__init__()
        # Meta's checkpoints hold them rounded to bf16.
        self.periods = nn.Buffer((100 ** (torch.arange(4) / 4)).bfloat16().float())

    def forward(self, *, H, W):
        sides = [(2 * torch.arange(count) + 1) / count - 1 for count in (H, W)]
        centres = torch.cartesian_prod(*sides).reshape(-1, 2, 1)
        angles = (2 * math.pi * centres / self.periods).flatten(1).tile(2)
        return angles.sin(), angles.cos()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.qkv.bias_mask = nn.Buffer(torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(WIDTH))
        self.proj = nn.Linear(WIDTH, WIDTH)

    def apply_rope(self, q, k, rope):
        sin, cos = rope

        def turned(heads):
            patches = heads[:, :, 1 + REGISTERS :]
            first, second = patches.chunk(2, -1)
            patches = patches * cos + torch.cat([-second, first], -1) * sin
            return torch.cat([heads[:, :, : 1 + REGISTERS], patches], 2)

        return turned(q), turned(k)

    def forward(self, x, rope):
        qkv = functional.linear(x, self.qkv.weight, self.qkv.bias * self.qkv.bias_mask)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*self.apply_rope(q, k, rope), v)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.rand(WIDTH)}) for _ in range(2))
        self.attn = Attention()
        *inward, outward = ("w1", "w2", "w3") if gated else ("fc1", "fc2")
        self.mlp = nn.ModuleDict(
            {name: nn.Linear(WIDTH, 48) for name in inward} | {outward: nn.Linear(48, WIDTH)}
        )

    def forward(self, x, rope):
        x = x + self.ls1.gamma * self.attn(self.norm1(x), rope)
        mlp, normed = self.mlp, self.norm2(x)
        if "w1" in mlp:
            return x + self.ls2.gamma * mlp.w3(functional.silu(mlp.w1(normed)) * mlp.w2(normed))
        return x + self.ls2.gamma * mlp.fc2(functional.gelu(mlp.fc1(normed)))


class MetaDino(nn.Module):
    def __init__(self, gated=False):
        super().__init__()
        torch.manual_seed(0)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, WIDTH, PATCH, PATCH)})
        self.cls_token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.storage_tokens = nn.Parameter(torch.randn(1, REGISTERS, WIDTH))
        self.mask_token = nn.Parameter(torch.zeros(1, WIDTH))
        self.rope_embed = Rope()
        self.blocks = nn.ModuleList(Block(gated) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        for name, weight in self.named_parameters():
            nn.init.normal_(weight, mean=float("norm" in name and "weight" in name), std=0.2)
        self.eval().requires_grad_(False)

    def layers(self, pixels):
        """The normed tokens after each block."""
        patches = self.patch_embed.proj(pixels)
        rope = self.rope_embed(H=patches.shape[2], W=patches.shape[3])
        prefix = torch.cat([self.cls_token, self.storage_tokens], 1).expand(pixels.shape[0], -1, -1)
        x = torch.cat([prefix, patches.flatten(2).transpose(1, 2)], 1)
        return [self.norm(x := block(x, rope)) for block in self.blocks]

    def forward(self, pixel_values):
        return self.layers(pixel_values)[-1]
