"""Upstream's own code for a RoPE, as a user would hand it to torch.onnx.export."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.sources.variant import Variant
from rope_export.variants import tarflow
from rope_export.variants.dinov3 import RopePositionEmbedding

# For each kind of positions: (transformers model, its rotary class, the helper that its attention calls).
TRANSFORMERS_CODE = {
    "sequence": (
        ("llama", "LlamaRotaryEmbedding", "apply_rotary_pos_emb"),
        ("gpt_neox", "GPTNeoXRotaryEmbedding", "apply_rotary_pos_emb"),
        ("glm4", "Glm4RotaryEmbedding", "apply_rotary_pos_emb"),
        ("deepseek_v3", "DeepseekV3RotaryEmbedding", "apply_rotary_pos_emb_interleave"),
        ("nanochat", "NanoChatRotaryEmbedding", "apply_rotary_pos_emb"),
    ),
    "mrope": (
        ("qwen2_vl", "Qwen2VLRotaryEmbedding", "apply_rotary_pos_emb"),
        ("qwen3_5", "Qwen3_5TextRotaryEmbedding", "apply_rotary_pos_emb"),
        ("glm4v", "Glm4vTextRotaryEmbedding", "apply_rotary_pos_emb"),
    ),
    "axial": (
        ("qwen2_vl", "Qwen2VLVisionRotaryEmbedding", "apply_rotary_pos_emb"),
        ("pixtral", "PixtralVisionRotaryEmbedding", "apply_rotary_pos_emb"),
    ),
}
Rotate = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Stock:
    """A module made from upstream's code, and a few words on where that comes from."""

    origin: str
    module: nn.Module


class _Module(nn.Module):
    """Takes q, k and `position_ids`; or q, k and an image with one pixel for each patch."""

    def __init__(self, rotary: nn.Module, rotate: Rotate) -> None:
        super().__init__()
        self.rotary = rotary
        self.rotate = rotate
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotate(*inputs)


def candidates(variant: Variant) -> Iterator[Stock]:
    """Yield code that may compute this RoPE. The caller keeps the first that does."""
    if variant.spec["kind"] == "tarflow":
        yield _tarflow(variant.spec)
    elif variant.spec["kind"] == "dinov3":
        yield from _dinov3(variant.spec)
    else:
        for model, rotary_class, helper_name in TRANSFORMERS_CODE[variant.rope.kind]:
            yield _transformers(variant, model, rotary_class, helper_name)


def _modeling(model: str) -> Any:
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def _transformers(variant: Variant, model: str, rotary_class: str, helper_name: str) -> Stock:
    """Return one model's rotary class and helper, configured with this variant's parameters."""
    from transformers import LlamaConfig

    config = LlamaConfig(head_dim=variant.rope.layout.head_dim)
    config.max_position_embeddings = variant.spec.get("max_position_embeddings", 2048)
    config.rope_parameters = dict(variant.spec["rope_parameters"])
    rotary = getattr(_modeling(model), rotary_class)(config)
    helper = getattr(_modeling(model), helper_name)

    def rotate(q: Tensor, k: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (table.to(q.dtype) for table in rotary(q, position_ids))
        return helper(q, k, cos, sin, unsqueeze_dim=0 if variant.rope.kind == "axial" else 1)

    return Stock(f"transformers' {rotary_class}", _Module(rotary, rotate))


def _dinov3(spec: dict[str, Any]) -> Iterator[Stock]:
    """Yield transformers' DINOv3 module, and then the drop-in, which takes every setting of a spec."""
    from transformers import DINOv3ViTConfig

    modeling = _modeling("dinov3_vit")
    sizes = {"hidden_size": spec["embed_dim"], "num_attention_heads": spec["num_heads"], "patch_size": 1}
    config = DINOv3ViTConfig(rope_theta=spec.get("base", 100.0), **sizes)
    rotary = modeling.DINOv3ViTRotaryEmbedding(config)
    yield Stock(
        "transformers' DINOv3ViTRotaryEmbedding",
        _Module(rotary, lambda q, k, image: modeling.apply_rotary_pos_emb(q, k, *rotary(image))),
    )

    settings = {key: value for key, value in spec.items() if key not in ("kind", "prefix_tokens")}
    periods = settings.pop("periods", None)
    drop_in = RopePositionEmbedding(**settings if periods else {"base": None} | settings)
    if periods:
        drop_in.periods.copy_(torch.tensor(periods))

    def rotate(q: Tensor, k: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        sin, cos = drop_in(H=image.shape[2], W=image.shape[3])
        return modeling.apply_rotary_pos_emb(q, k, cos.to(q.dtype), sin.to(q.dtype))

    yield Stock("RopePositionEmbedding, with transformers' rotation", _Module(drop_in, rotate))


def _tarflow(spec: dict[str, Any]) -> Stock:
    rotary = tarflow.VisionRotaryEmbedding(spec["dim"], theta=spec["theta"])

    def rotate(q: Tensor, k: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        angles = rotary(tarflow.get_positions(image.shape[2], image.shape[3], spec.get("pt_seq_len")))
        return tarflow.apply_rope(q, angles), tarflow.apply_rope(k, angles)

    return Stock("TarFlow's formulas in torch (upstream is in JAX)", _Module(rotary, rotate))


def stock_inputs(feeds: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a graph's inputs as upstream's code takes them: with an image in the place of `grid`."""
    inputs = dict(feeds)
    if "grid" in inputs:
        sides = inputs.pop("grid").tolist()
        inputs["image"] = torch.zeros(1, 1, *sides, dtype=inputs["q"].dtype)
    return inputs
