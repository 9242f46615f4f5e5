"""Loads whatever a MODEL argument names, and works out how that model is fed."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rope_export.backbones.calling import MAIN_OUTPUT, spare_copy, takes
from rope_export.backbones.inputs import Inputs, OnlyExamples
from rope_export.backbones.loading.diffusers_models import DIFFUSERS_WEIGHTS, is_diffusers, load_diffusers
from rope_export.backbones.loading.errors import explaining_load_errors
from rope_export.backbones.loading.known_inputs import known_inputs
from rope_export.backbones.loading.meta_dinov3 import load_meta_dinov3
from rope_export.backbones.loading.sound_inputs import sound_inputs
from rope_export.backbones.loading.timm_models import TIMM_WEIGHTS, is_timm, load_timm
from rope_export.backbones.loading.transformers_models import FileOutputs, load_pretrained
from rope_export.backbones.loading.user_code import RETURN_THIS, run_function
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.vision_towers import GRID, Tower
from rope_export.core.errors import RequestError
from rope_export.core.sizes import counted
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.sources.checkpoint import WEIGHT_FILES, has_weights, weights_beside
from rope_export.sources.config_file import json_object
from rope_export.sources.hub import is_hub_id
from rope_export.sources.meta_checkpoint import ASSUMED, MetaCheckpoint, is_state_file
from rope_export.sources.resolve import config_path
from rope_export.sources.text_file import read_text
from rope_export.system.stages import stage

Model = str | os.PathLike[str] | nn.Module | tuple[nn.Module, Inputs]
LEFT_OUT = "Only the checkpoint's DINOv3 was loaded. That leaves out {}, such as {}."
NAME_ITS_FOLDER = "Name the folder that holds it and its config.json. If there is none, use file.py:function."


def load_backbone(
    model: Model,
    part: str | None = None,
    file_outputs: FileOutputs | None = None,
    examples: Examples | None = None,
    kind: FileKind | None = None,
) -> Backbone:
    """Load a model in fp32 on the CPU, with the description of its inputs.

    Args:
        model: A folder, a Hugging Face id, Meta's .pth of a DINOv3, `file.py:function`, a module, or a module
            with its inputs.
        part: Which part of a transformers model to take, if several have RoPE.
        file_outputs: The outputs of a file. A transformers checkpoint gets the head that gives them.
        examples: One example of each input, for a model whose inputs are not otherwise known.
        kind: Which piece of a transformers model to take, where a part is not enough to say: its embeddings,
            its vision tower, or one half of an encoder-decoder.

    Raises:
        RequestError: The model cannot be found or loaded, is not in fp32, or has unknown inputs.
    """
    if isinstance(model, nn.Module | tuple):
        module, inputs = model if isinstance(model, tuple) else (model, None)
        _require_fp32(module)
        return Backbone(type(module).__name__, *_with_inputs(spare_copy(module), inputs, examples))

    name = os.fspath(model)
    stage(f"Loading {name}")
    try:
        if function := re.fullmatch(r"(.+\.py):(\w+)", name):
            module, inputs = run_function(Path(function[1]), function[2])
            _require_fp32(module)
            return Backbone(name, *_with_inputs(module, inputs, examples))
        if is_state_file(name):
            return _from_meta_checkpoint(name, part)
        _require_folder_or_id(name)
        return _from_config(name, part, file_outputs or {}, examples, kind)
    except RequestError as error:
        raise error.within(name) from error


def _require_folder_or_id(name: str) -> None:
    if name.endswith(".py") or not (os.path.exists(name) or is_hub_id(name)):
        raise RequestError("That is not a model.", "Give a Hugging Face folder or id, or file.py:function.")
    path = Path(name)
    if path.is_file() and any(path.match(pattern) for pattern in WEIGHT_FILES):
        raise RequestError("That is a file of weights.", NAME_ITS_FOLDER)


def _from_meta_checkpoint(name: str, part: str | None) -> Backbone:
    checkpoint = MetaCheckpoint.read(Path(name), part)
    module, inputs = _with_inputs(load_meta_dinov3(checkpoint), None, None)
    notes = [ASSUMED]
    if checkpoint.others:
        notes.append(LEFT_OUT.format(counted(len(checkpoint.others), "tensor"), checkpoint.others[0]))
    return Backbone(name, module, inputs, notes, MAIN_OUTPUT, stored_variants=checkpoint.variants())


def _from_config(
    name: str, part: str | None, file_outputs: FileOutputs, examples: Examples | None, kind: FileKind | None
) -> Backbone:
    """Load a folder or id with timm, diffusers or transformers, as its config.json calls for."""
    path = config_path(name)
    document = json_object(read_text(path))
    backbone = partial(Backbone, name, has_random_weights=not has_weights(name))
    if is_timm(document):
        module = _load_with(load_timm, name, path, document, TIMM_WEIGHTS)
        return backbone(*_with_inputs(module, None, examples), exported_output=MAIN_OUTPUT)
    if is_diffusers(document):
        module = _load_with(load_diffusers, name, path, document, DIFFUSERS_WEIGHTS)
        return backbone(*_with_inputs(module, None, examples))

    loaded = load_pretrained(name, path, part, file_outputs, kind)
    module, inputs = _with_inputs(loaded.module, None, examples)
    if isinstance(inputs, OnlyExamples):
        return backbone(module, inputs)
    if isinstance(module, Tower):
        return backbone(module, inputs, from_config=loaded.variants)
    return backbone(
        module,
        inputs,
        exported_output=loaded.exported_output,
        from_config=loaded.variants,
        has_rope=loaded.has_rope,
        dropped_head=loaded.dropped_head,
    )


def _load_with(
    load: Callable[[Mapping[str, Any], Path | None], nn.Module],
    name: str,
    config: Path,
    document: Mapping[str, Any],
    weight_files: tuple[str, ...],
) -> nn.Module:
    """Call timm's or diffusers' loader on a config, and on the weights beside it if there are any."""
    weights = weights_beside(name, config, weight_files) if has_weights(name) else None
    with explaining_load_errors(
        "The model cannot be loaded.", "Check its config, and that its weights are whole and match that."
    ):
        return load(document, weights).float()


def _require_fp32(module: nn.Module) -> None:
    for weight in module.parameters():
        if weight.is_floating_point() and (weight.dtype != torch.float32 or not weight.is_cpu):
            raise RequestError(
                "The model is not in fp32 on the CPU, which is where it serves as the reference.",
                "Load it so, and pass --dtype for the graph's type.",
            )


def _with_inputs(
    module: nn.Module, inputs: Inputs | None, examples: Examples | None
) -> tuple[nn.Module, Inputs]:
    """Return the module to run, which for a vision tower is a wrapper, and how it is fed."""
    if inputs is None and takes(module, GRID) and hasattr(module, "config"):
        module = Tower(module)
    inputs = inputs or known_inputs(module)
    if inputs:
        return module, inputs
    if examples:
        return module, OnlyExamples.of(examples)
    if sound := sound_inputs(module):
        return module, sound
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise RequestError(
            "It is an encoder-decoder, which takes two files.",
            "Write them both with -o FOLDER/, or choose with --part encoder or decoder.",
        )
    raise RequestError(
        "Its inputs are not known.",
        "Give an example of each with --inputs FILE.npz. For dynamic sizes, use file.py:function. "
        f"{RETURN_THIS}",
    )
