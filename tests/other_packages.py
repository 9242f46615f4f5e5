"""Small models of timm and diffusers, and transformers' vision models, as folders with a config."""

import sys
from unittest import mock

from small_models import VISION
from support import write_json

TIMM = {
    "dinov3": "vit_small_patch16_dinov3",
    "eva02": "eva02_tiny_patch14_224",
    "rope-vit": "vit_small_patch16_rope_224",
    "mixed": "vit_small_patch16_rope_mixed_224",
    "pe": "vit_pe_core_tiny_patch16_384",
    "naflex": "naflexvit_base_patch16_gap",
}
SMALL = {"embed_dim": 64, "depth": 2, "num_heads": 2}
OWN = {"pe": {"attn_pool_num_heads": 2}, "naflex": {"rope_type": "axial"}}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "intermediate_size": 48}
CONFIGS = {
    name: {"architecture": architecture, "num_classes": 5, "model_args": SMALL | OWN.get(name, {})}
    for name, architecture in TIMM.items()
} | {
    "flux": {"_class_name": "FluxTransformer2DModel", "in_channels": 8, "axes_dims_rope": [4, 6, 6]}
    | {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    | {"joint_attention_dim": 24, "pooled_projection_dim": 12},
    "wan": {"_class_name": "WanTransformer3DModel", "in_channels": 4, "out_channels": 4, "text_dim": 24}
    | {"num_layers": 2, "attention_head_dim": 24, "num_attention_heads": 2, "ffn_dim": 32, "freq_dim": 16},
    "dinov3-backbone": VISION
    | {"model_type": "dinov3_vit", "architectures": ["DINOv3ViTBackbone"], "out_indices": [1, 2]},
    "sam3": VISION
    | {"model_type": "sam3_vit_model", "image_size": 32, "pretrain_image_size": 16, "window_size": 4}
    | {"global_attn_indexes": [1]},
    "eomt": VISION | {"model_type": "eomt_dinov3", "image_size": 24, "num_blocks": 1, "num_queries": 3},
    "qwen2-vl": TOWER | {"model_type": "qwen2_vl_vision", "embed_dim": 32},
    "qwen2.5-vl": TOWER
    | {"model_type": "qwen2_5_vl_vision", "out_hidden_size": 32, "window_size": 8}
    | {"fullatt_block_indexes": [1]},
    "qwen3-vl": TOWER
    | {"model_type": "qwen3_vl_vision", "out_hidden_size": 32, "num_position_embeddings": 16}
    | {"deepstack_visual_indexes": [0]},
}
# timm imports these for its data loaders, and none of its models calls them.
TORCHVISION = "", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"


def import_timm():
    """With a stand-in for torchvision, whose wheels do not import beside a CPU build of torch."""
    stand_ins = {f"torchvision{name}": mock.MagicMock() for name in TORCHVISION}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    for name in ("ToTensor", "RandomCrop"):
        setattr(stand_ins["torchvision"].transforms, name, object)
    sys.modules.update(stand_ins)
    try:
        import timm
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return timm


def package_folder(name, parent, **changes):
    if name in TIMM:
        import_timm()
    return write_json(parent / name / "config.json", CONFIGS[name] | changes).parent
