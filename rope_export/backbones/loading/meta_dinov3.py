"""Puts the weights of Meta's DINOv3 checkpoint into transformers' model of it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.core.errors import UnsupportedError, importing, summary
from rope_export.sources.meta_checkpoint import BUILD_IT, PERIODS, MetaCheckpoint

# Each pattern of Meta's names, with transformers' name for it.
NAMES = {
    r"^cls_token": "embeddings.cls_token",
    r"^mask_token": "embeddings.mask_token",
    r"^storage_tokens": "embeddings.register_tokens",
    r"^patch_embed\.proj": "embeddings.patch_embeddings",
    r"^blocks": "model.layer",
    r"\.attn\.proj": ".attention.o_proj",
    r"\.attn\.": ".attention.",
    r"\.ls(\d)\.gamma": r".layer_scale\1.lambda1",
    r"\.mlp\.w1": ".mlp.gate_proj",
    r"\.mlp\.(fc1|w2)": ".mlp.up_proj",
    r"\.mlp\.(fc2|w3)": ".mlp.down_proj",
}
# The mask is folded into its bias, and the norm serves only small crops in training.
NOT_WEIGHTS = re.compile(rf"{PERIODS}|bias_mask$|^local_cls_norm\.")
NORM_EPSILON = 1e-5


def load_meta_dinov3(checkpoint: MetaCheckpoint) -> nn.Module:
    """Return transformers' model with every weight of the checkpoint, and with its periods.

    Raises:
        UnsupportedError: A weight has no place in that model, or one is missing.
    """
    transformers = importing("transformers", "Meta's DINOv3 checkpoint", "hf")
    try:
        weights = dict(_renamed(checkpoint.state))
        config = transformers.DINOv3ViTConfig(**_settings(checkpoint, weights), attn_implementation="eager")
        with torch.device("meta"):
            model = transformers.DINOv3ViTModel(config)
        weights.setdefault("embeddings.register_tokens", torch.zeros(1, 0, checkpoint.width))
        missing, unexpected = model.load_state_dict(weights, strict=False, assign=True)
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"Its weights are not those of a DINOv3. {summary(error)}", BUILD_IT
        ) from error
    if unexpected:
        raise UnsupportedError(f"transformers' DINOv3 has no place for its {unexpected[0]}.", BUILD_IT)
    if missing:
        raise UnsupportedError(f"It has nothing for {missing[0]} of transformers' DINOv3.", BUILD_IT)

    # Meta's are rounded to bf16, and its model rotates by them as they are.
    model.rotary_emb.inv_freq = 1 / checkpoint.state[PERIODS].float()
    return model


def _renamed(state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights in fp32, under transformers' names and in its shapes."""
    for name, stored in state.items():
        if NOT_WEIGHTS.search(name):
            continue
        weight = stored.float()
        if f"{name}_mask" in state:
            weight = weight * state[f"{name}_mask"].float()
        if name == "mask_token":
            weight = weight.reshape(1, 1, -1)
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)

        if ".qkv." not in name:
            yield name, weight
            continue
        for projection, part in zip(("q_proj", "k_proj", "v_proj"), weight.chunk(3), strict=True):
            yield name.replace("qkv", projection), part.clone()


def _settings(checkpoint: MetaCheckpoint, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the config that the weights' shapes call for."""
    first = "model.layer.0"
    _, channels, patch_size, _ = weights["embeddings.patch_embeddings.weight"].shape
    has_qkv_bias = f"{first}.attention.q_proj.bias" in weights
    return {
        "patch_size": patch_size,
        "num_channels": channels,
        "hidden_size": checkpoint.width,
        "intermediate_size": len(weights[f"{first}.mlp.up_proj.weight"]),
        "num_hidden_layers": sum(name.endswith(".norm1.weight") for name in weights),
        "num_attention_heads": checkpoint.heads,
        "num_register_tokens": checkpoint.registers,
        "rope_theta": checkpoint.base,
        "layer_norm_eps": NORM_EPSILON,
        "use_gated_mlp": f"{first}.mlp.gate_proj.weight" in weights,
        "hidden_act": "silu" if f"{first}.mlp.gate_proj.weight" in weights else "gelu",
        "query_bias": has_qkv_bias,
        "key_bias": has_qkv_bias,
        "value_bias": has_qkv_bias,
        "proj_bias": f"{first}.attention.o_proj.bias" in weights,
        "mlp_bias": f"{first}.mlp.up_proj.bias" in weights,
    }
