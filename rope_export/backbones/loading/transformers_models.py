"""A MODEL that is a transformers folder or id. Remote code never runs."""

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
from rope_export.backbones.loading.random_weights import initialised, require_room
from rope_export.core.errors import RequestError, UnsupportedError, brief, choose, summary
from rope_export.sources.checkpoint import ENTRY_FILES, has_weights, weights_beside
from rope_export.sources.model_config import Part, config_variants, parts_of
from rope_export.sources.resolve import read_config
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import model_classes
from rope_export.sources.variant import Variant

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
    """`path` is that of its config."""
    document, config = read_config(path)
    chosen = _chosen_part([each for each in parts_of(config, document) if each.has_rope], part, config)
    is_trained = has_weights(name)
    if is_trained and document.get("quantization_config"):
        raise UnsupportedError(
            "The checkpoint is quantized.", "Give its float weights. `check --rope-only` needs none."
        )
    with quiet_transformers():
        model_class, exported = _model_class(config, chosen, file_outputs)
        try:
            build = functools.partial(
                model_class._from_config, config, attn_implementation="eager", dtype=torch.float32
            )
            require_room(build)
            if is_trained:
                named = document.get("transformers_weights")
                weights_beside(name, path, (named,) if isinstance(named, str) else ENTRY_FILES)
            model = _loaded(model_class, path.parent, config) if is_trained else initialised(build)
        except RequestError:
            raise
        except Exception as error:  # safetensors and each model raise their own kinds
            raise RequestError(
                f"transformers cannot load the model. {summary(error)}",
                "Check that its weights are whole and not Git LFS pointers, and that they match its config.",
            ) from error
    module = _submodel(model, chosen) if exported == MAIN_OUTPUT else model
    return Pretrained(
        module,
        exported,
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
    return parts[0 if wanted is None else names.index(choose("--part", wanted, names))]


def _model_class(config: Any, part: Part, file_outputs: FileOutputs) -> tuple[Any, str | None]:
    """The class that gives a file's outputs, and the output that is exported from it."""
    import transformers as t

    declared = {name: getattr(t, name) for name in config.architectures or [] if hasattr(t, name)}
    unknown = {name: width for name, width in file_outputs.items() if not BASE_OUTPUT.match(name)}
    if MAIN_OUTPUT not in file_outputs:
        for name in declared:
            if name.endswith("Backbone"):
                return declared[name], "feature_maps"
    heads = [each for name, each in declared.items() if "For" in name or "LMHead" in name]
    text = config.get_text_config()
    vocabulary = getattr(text, "vocab_size", 0)
    wants_logits = any(
        "logits" in name or width == vocabulary != getattr(text, "hidden_size", 0)
        for name, width in unknown.items()
    )
    if wants_logits:
        mappings = (
            t.MODEL_FOR_CAUSAL_LM_MAPPING,
            t.MODEL_FOR_MASKED_LM_MAPPING,
            t.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        )
        heads += [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if heads and (wants_logits or (unknown and not part.path)):
        return heads[0], None
    bases = [t.MODEL_MAPPING[type(config)]] if type(config) in t.MODEL_MAPPING else []
    bases += [each for each in model_classes(type(config)) if issubclass(each, t.PreTrainedModel)]
    if wants_logits or not bases:
        kind = f"{config.model_type!r} that gives logits" if wants_logits else repr(config.model_type)
        raise UnsupportedError(
            f"transformers has no model of type {kind}.",
            "Leave out --cache. For a head of your own, pass file.py:function."
            if wants_logits
            else "Build the model in a file, and pass file.py:function.",
        )
    return bases[0], MAIN_OUTPUT


def _loaded(model_class: Any, folder: Path, config: Any) -> nn.Module:
    model, account = model_class.from_pretrained(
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
    if missing := sorted(key for key in account["missing_keys"] if "pooler" not in key):
        raise RequestError(
            f"The checkpoint lacks {brief(missing)}.", "Give a whole checkpoint of this model."
        )
    return model


def _submodel(model: nn.Module, part: Part) -> nn.Module:
    from transformers import PreTrainedModel

    config = functools.reduce(getattr, part.path, model.config)
    alike = [m for m in model.modules() if isinstance(m, PreTrainedModel) and type(m.config) is type(config)]
    # Some models hand their parts a copy of the config.
    for module in [m for m in alike if m.config is config] or alike[
        : len({id(m.config) for m in alike}) == 1
    ]:
        return module
    raise UnsupportedError(f"Its {part.name} part is not a model of its own.", "Pass file.py:function.")
