"""Loads a MODEL that is a transformers folder or id. Remote code never runs."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rope_export.backbones.calling import MAIN_OUTPUT
from rope_export.backbones.loading.errors import explaining_load_errors, require_whole_checkpoint
from rope_export.backbones.loading.random_weights import initialised, require_room
from rope_export.core.errors import RequestError, UnsupportedError, choose
from rope_export.sources.checkpoint import ENTRY_FILES, has_weights, weights_beside
from rope_export.sources.model_config import Part, config_variants, parts_of
from rope_export.sources.resolve import read_config
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import model_classes
from rope_export.sources.variant import Variant

# A model gives these outputs without a head.
BASE_OUTPUT = re.compile(r"last_hidden_state|pooler_output|hidden_states|attentions")
# The outputs of a file that the model is to be compared with, and the length of each one's last axis.
FileOutputs = Mapping[str, int | None]


@dataclass(frozen=True)
class Pretrained:
    module: nn.Module
    # The output that `backbone` writes. None for a model with a head, which is loaded for `check` alone.
    exported_output: str | None
    variants: Callable[[], list[Variant]]


def load_pretrained(name: str, path: Path, part: str | None, file_outputs: FileOutputs) -> Pretrained:
    """Load a transformers model with eager attention, with random weights if it has none.

    Args:
        name: The folder or id.
        path: Its config.json.
        part: Which part to take, if several have RoPE.
        file_outputs: The outputs that the model must give, which decide its head.

    Raises:
        UnsupportedError: The model has no RoPE, is quantized, or has no class that gives those outputs.
        RequestError: `part` is missing or unknown, or the model cannot be loaded.
    """
    document, config = read_config(path)
    rope_parts = [candidate for candidate in parts_of(config, document) if candidate.has_rope]
    chosen = _chosen_part(rope_parts, part, config)
    is_trained = has_weights(name)
    if is_trained and document.get("quantization_config"):
        raise UnsupportedError(
            "The checkpoint is quantized.", "Give its float weights. `check --rope-only` needs none."
        )

    with quiet_transformers():
        model_class, exported_output = _model_class(config, chosen, file_outputs)
        with explaining_load_errors(
            "transformers cannot load the model.",
            "Check that its weights are whole and not Git LFS pointers, and that they match its config.",
        ):
            build = functools.partial(
                model_class._from_config, config, attn_implementation="eager", dtype=torch.float32
            )
            require_room(build)
            if is_trained:
                weights_file = document.get("transformers_weights")
                weights_beside(name, path, (weights_file,) if isinstance(weights_file, str) else ENTRY_FILES)
                model = _from_checkpoint(model_class, path.parent, config)
            else:
                model = initialised(build)

    module = _submodel(model, chosen) if exported_output == MAIN_OUTPUT else model
    return Pretrained(
        module,
        exported_output,
        lambda: config_variants(copy.deepcopy(config), document, chosen.name),
    )


def _chosen_part(parts: list[Part], wanted: str | None, config: Any) -> Part:
    names = [part.name for part in parts]
    if not parts:
        raise UnsupportedError(
            f"model_type = {config.model_type!r} declares no RoPE.", "Name a model with RoPE."
        )
    if wanted is None and len(parts) > 1:
        raise RequestError(
            f"It has {len(parts)} parts with RoPE.", f"Choose with --part {' or '.join(names)}."
        )
    if wanted is None:
        return parts[0]
    return parts[names.index(choose("--part", wanted, names))]


def _model_class(config: Any, part: Part, file_outputs: FileOutputs) -> tuple[Any, str | None]:
    """Return the class that gives a file's outputs, and the output that is exported from it."""
    import transformers

    declared = {
        name: getattr(transformers, name)
        for name in config.architectures or []
        if hasattr(transformers, name)
    }
    if MAIN_OUTPUT not in file_outputs:
        for name in declared:
            if name.endswith("Backbone"):
                return declared[name], "feature_maps"

    head_outputs = {name: width for name, width in file_outputs.items() if not BASE_OUTPUT.match(name)}
    heads = [model_class for name, model_class in declared.items() if "For" in name or "LMHead" in name]
    if _has_logits(head_outputs, config.get_text_config()):
        heads += _language_model_classes(config)
        if not heads:
            raise UnsupportedError(
                f"transformers has no model of type {config.model_type!r} that gives logits.",
                "Leave out --cache or --target genai. For a head of your own, pass file.py:function.",
            )
        return heads[0], None
    if heads and head_outputs and not part.path:
        return heads[0], None
    return _base_class(config), MAIN_OUTPUT


def _has_logits(outputs: FileOutputs, text_config: Any) -> bool:
    """Tell whether an output is named as logits are, or has a width that only the vocabulary explains."""
    vocab_size = getattr(text_config, "vocab_size", 0)
    for name, width in outputs.items():
        if "logits" in name:
            return True
        if width == vocab_size and vocab_size != getattr(text_config, "hidden_size", 0):
            return True
    return False


def _language_model_classes(config: Any) -> list[Any]:
    import transformers

    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    return [mapping[type(config)] for mapping in mappings if type(config) in mapping]


def _base_class(config: Any) -> Any:
    """Return the class of the config's model without a head."""
    from transformers import MODEL_MAPPING, PreTrainedModel

    bases = [MODEL_MAPPING[type(config)]] if type(config) in MODEL_MAPPING else []
    bases += [base for base in model_classes(type(config)) if issubclass(base, PreTrainedModel)]
    if not bases:
        raise UnsupportedError(
            f"transformers has no model of type {config.model_type!r}.",
            "Build the model in a file, and pass file.py:function.",
        )
    return bases[0]


def _from_checkpoint(model_class: Any, folder: Path, config: Any) -> nn.Module:
    model, loading_info = model_class.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        weights_only=True,
        local_files_only=True,
        output_loading_info=True,
    )
    # transformers would fill the gaps with random numbers. A pooler plays no part in the hidden state.
    require_whole_checkpoint(key for key in loading_info["missing_keys"] if "pooler" not in key)
    return model


def _submodel(model: nn.Module, part: Part) -> nn.Module:
    """Return the outermost model within `model` that was built from the part's config."""
    from transformers import PreTrainedModel

    config = functools.reduce(getattr, part.path, model.config)
    candidates = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel) and type(module.config) is type(config)
    ]
    for module in candidates:
        if module.config is config:
            return module

    # Some models hand their parts a copy of the config. That serves if there is only one of its type.
    if len({id(module.config) for module in candidates}) == 1:
        return candidates[0]
    raise UnsupportedError(f"Its {part.name} part is not a model of its own.", "Pass file.py:function.")
