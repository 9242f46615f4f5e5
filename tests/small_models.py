"""Small real models, and their exports by the stock exporters."""

import math
import warnings

import numpy as np
import torch
from support import LLAMA, declared_shapes, run_as_declared, write_json
from torch import nn

from rope_export import Image
from rope_export.backbones.loading.resolve import load_backbone

TEXT = LLAMA | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "patch_size": 4,
}
LONG = {"original_max_position_embeddings": 40}
CONFIGS = {
    "llama": TEXT,
    "dynamic": TEXT | {"max_position_embeddings": 48, "rope_scaling": {"type": "dynamic", "factor": 4}},
    "yarn": TEXT | {"rope_scaling": {"type": "yarn", "factor": 12.8, **LONG}},
    "longrope": TEXT
    | {"rope_scaling": {"type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8, **LONG}},
    "gemma3": TEXT
    | {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 16}
    | {"layer_types": ["sliding_attention", "full_attention"], "rope_theta": 1e6},
    "qwen2-vl": TEXT
    | {"model_type": "qwen2_vl_text", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    "neox": TEXT | {"model_type": "gpt_neox", "rotary_pct": 0.5},
    "moe": TEXT
    | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "cohere": TEXT | {"model_type": "cohere"},
    "gptj": {
        "model_type": "gptj",
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "rotary_dim": 8,
        "vocab_size": 101,
    },
    "modernbert": {key: value for key, value in TEXT.items() if key != "rope_theta"}
    | {"model_type": "modernbert", "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "dinov3": VISION | {"model_type": "dinov3_vit", "num_register_tokens": 4},
    "pixtral": VISION | {"model_type": "pixtral", "head_dim": 16},
    "qwen2-vl-vision": {"model_type": "qwen2_vl_vision", "depth": 1, "embed_dim": 32, "hidden_size": 32}
    | {"num_heads": 2, "patch_size": 2},
}


def folder_of(name, parent, **changes):
    return write_json(parent / name / "config.json", CONFIGS[name] | changes).parent


def model_of(name, parent, logits=False, **changes):
    return load_backbone(
        folder_of(name, parent, **changes), file_outputs={"logits": None} if logits else {}
    ).module


def assert_gives_the_first_output(file, model, atol=2e-4, pixels=(20, 28)):
    """Run a file in onnxruntime beside its model. 60 tokens are past every threshold in `CONFIGS`."""
    shapes = declared_shapes(file)
    random = torch.Generator().manual_seed(0)

    def shape_of(name, *usual):
        return [declared or length for declared, length in zip(shapes[name], usual, strict=True)]

    if "pixel_values" in shapes:
        inputs = {"pixel_values": torch.randn(shape_of("pixel_values", 1, 3, *pixels), generator=random)}
    else:
        ids = torch.randint(3, 100, shape_of("input_ids", 2, 60), generator=random)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "position_ids" in shapes:
            positions = torch.arange(ids.shape[1]).expand_as(ids)
            is_mrope = len(shapes["position_ids"]) == 3
            axes = torch.stack([positions, positions // 5, positions % 5])
            inputs["position_ids"] = axes if is_mrope else positions
    expected = model(**inputs)
    expected = expected if isinstance(expected, torch.Tensor) else expected[0]
    np.testing.assert_allclose(run_as_declared(file, **inputs)[0], expected.detach(), atol=atol)


class Outputs(nn.Module):
    def __init__(self, model, names, output):
        super().__init__()
        self.model = model
        self.names = names
        self.output = output

    def forward(self, *inputs):
        named = dict(zip(self.names, inputs, strict=True))
        if not hasattr(self.model, "config"):
            return self.model(*inputs)
        return self.model(**named, **{"use_cache": False} if "input_ids" in named else {})[self.output]


def stock_export(model, path, inputs, axes, dynamo=True, opset=18, output="last_hidden_state"):
    """`axes` gives each input's dynamic axes."""
    if dynamo:
        dynamic = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs)
        options = {"dynamic_shapes": (dynamic,) if axes else None, "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": {name: {axis: f"{name}{axis}" for axis in axes[name]} for name in axes}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Outputs(model, list(inputs), output).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=[output],
            opset_version=opset,
            dynamo=dynamo,
            **options,
        )
    return path


def text_export(model, path, position_axes=0, **options):
    inputs = {
        "input_ids": torch.ones(2, 9, dtype=torch.int64),
        "attention_mask": torch.ones(2, 9, dtype=torch.int64),
    }
    axes = dict.fromkeys(inputs, (0, 1))
    if position_axes:
        inputs["position_ids"] = (
            torch.arange(9).repeat(3, 2, 1) if position_axes == 3 else torch.arange(9).repeat(2, 1)
        )
        axes["position_ids"] = (1, 2) if position_axes == 3 else (0, 1)
    return stock_export(model, path, inputs, axes, **options)


def image_export(model, path, side=4, **options):
    return stock_export(
        model,
        path,
        {"pixel_values": torch.zeros(2, 3, 4 * side, 6 * side)},
        {"pixel_values": (0, 2, 3)},
        **options,
    )


class SpecRope(nn.Module):
    """DINOv3's own class as its documentation describes it, with its attributes, and traps to choose from."""

    def __init__(self, head_dim, normalize_coords="separate", typed=True):
        super().__init__()
        self.D_head = head_dim
        self.normalize_coords = normalize_coords
        self.typed = typed
        self.shift_coords = self.jitter_coords = self.rescale_coords = self.dtype = None
        self.register_buffer("periods", torch.linspace(1, 20, head_dim // 4))

    def divisors(self, H, W):
        return (max(H, W),) * 2 if self.normalize_coords == "max" else (H, W)

    def forward(self, *, H, W):
        kind = {"dtype": torch.float32} if self.typed else {}
        sides = [torch.arange(0.5, n, **kind) / d for n, d in zip((H, W), self.divisors(H, W), strict=True)]
        centres = 2 * torch.stack(torch.meshgrid(*sides, indexing="ij"), -1).flatten(0, 1) - 1
        angles = (2 * math.pi * centres[..., None] / self.periods).flatten(1).tile(2)
        return angles.sin(), angles.cos()


class AreaRope(SpecRope):
    def divisors(self, H, W):
        return (math.sqrt(H * W),) * 2


class TinyViT(nn.Module):
    def __init__(self, rope):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Conv2d(3, 32, 4, 4)
        self.rope = rope
        self.qkv = nn.Linear(32, 96)
        self.token = nn.Parameter(torch.randn(1, 1, 32))
        nn.init.normal_(self.qkv.weight, std=0.3)

    def forward(self, image):
        patches = self.embed(image)
        sin, cos = self.rope(H=patches.shape[2], W=patches.shape[3])
        x = torch.cat([self.token.expand(image.shape[0], -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        q, k, v = self.qkv(x).reshape(x.shape[0], -1, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()

        def turned(heads):
            rest = heads[:, :, 1:]
            first, second = rest.chunk(2, -1)
            return torch.cat([heads[:, :, :1], rest * cos + torch.cat([-second, first], -1) * sin], 2)

        weights = (turned(q) @ turned(k).transpose(-1, -2) / 4).softmax(-1)
        return x + (weights @ v).transpose(1, 2).flatten(2)


def vit(rope_class=SpecRope, **settings):
    return TinyViT(rope_class(16, **settings)).eval(), Image(patch_size=4)
