"""What a MODEL names, and how that model is fed."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rope_export.backbones.eager import Backbone
from rope_export.backbones.inputs import Custom, Image, Inputs, Tokens
from rope_export.backbones.pretrained import FileOutputs, load_pretrained
from rope_export.backbones.user_code import RETURN_THIS, run_function
from rope_export.core.errors import RequestError
from rope_export.core.sizes import Size
from rope_export.sources.hub import is_hub_id

Model = str | os.PathLike[str] | nn.Module | tuple[nn.Module, Inputs]
# These join a batch of images into one sequence, in a Python loop.
ONE_IMAGE_AT_A_TIME = ("pixtral",)


def load_backbone(model: Model, part: str | None = None, file_outputs: FileOutputs | None = None) -> Backbone:
    """With `file_outputs`, a transformers checkpoint gets the head that gives them."""
    if isinstance(model, nn.Module | tuple):
        module, inputs = model if isinstance(model, tuple) else (model, None)
        return Backbone(type(module).__name__, _in_fp32(module), inputs or _inputs_of(module))
    name = os.fspath(model)
    try:
        if function := re.fullmatch(r"(.+\.py):(\w+)", name):
            module, inputs = run_function(Path(function[1]), function[2])
            return Backbone(name, _in_fp32(module), inputs or _inputs_of(module))
        if name.endswith(".py") or not (os.path.exists(name) or is_hub_id(name)):
            raise RequestError(
                "That is not a model.", "Give a Hugging Face folder or id, or file.py:function."
            )
        loaded = load_pretrained(name, part, file_outputs or {})
        return Backbone(
            name,
            loaded.module,
            _inputs_of(loaded.module),
            loaded.notes,
            loaded.exported_output,
            loaded.variants,
        )
    except RequestError as error:
        raise error.within(name) from error


def _in_fp32(module: nn.Module) -> nn.Module:
    if any(p.is_floating_point() and (p.dtype != torch.float32 or not p.is_cpu) for p in module.parameters()):
        raise RequestError(
            "The model is not in fp32 on the CPU, which is where it serves as the reference.",
            "Load it so, and pass --dtype for the graph's type.",
        )
    return module


def _inputs_of(module: nn.Module) -> Inputs:
    config: Any = getattr(module, "config", module)
    wanted, patch = inspect.signature(module.forward).parameters, getattr(config, "patch_size", None)
    if "grid_thw" in wanted:
        return _packed_patches(config, next(iter(wanted)))
    if "input_ids" in wanted and hasattr(config, "get_text_config"):
        text = config.get_text_config()
        return Tokens(text.vocab_size, bos_token_id=getattr(text, "bos_token_id", None))
    if isinstance(patch, int):
        batched = getattr(config, "model_type", None) not in ONE_IMAGE_AT_A_TIME
        return Image(patch, getattr(config, "num_channels", 3), batched=batched)
    raise RequestError("Its inputs are not known.", f"Build it in file.py:function. {RETURN_THIS}")


def _packed_patches(config: Any, name: str) -> Custom:
    """Qwen2-VL's towers. A grid here counts merged blocks, and the batch counts frames."""
    merge = config.spatial_merge_size
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2

    def make(size: Size) -> dict[str, np.ndarray]:
        assert size.grid is not None
        grid = np.array([[size.batch, merge * size.grid[0], merge * size.grid[1]]])
        return {
            name: np.random.default_rng(0).standard_normal((grid.prod(), width), np.float32),
            "grid_thw": grid,
        }

    return Custom(make, grid=True)
