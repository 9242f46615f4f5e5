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

from rope_export.backbones.calling import MAIN_OUTPUT, takes
from rope_export.backbones.loading.errors import explaining_load_errors, require_whole_checkpoint
from rope_export.backbones.loading.random_weights import initialised, require_room
from rope_export.backbones.model_pieces import Embeddings, ImageFeatures, Seq2SeqDecoder
from rope_export.backbones.vision_towers import GRID
from rope_export.core.errors import RequestError, UnsupportedError, choose
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.sources.checkpoint import ENTRY_FILES, has_weights, weights_beside
from rope_export.sources.file_parts import part_in
from rope_export.sources.model_config import Part, config_variants, parts_of
from rope_export.sources.resolve import read_config
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import model_classes
from rope_export.sources.variant import Variant

# A model gives these outputs without a head.
BASE_OUTPUT = re.compile(r"last_hidden_state|pooler_output|hidden_states|attentions")
# The outputs of a file that the model is to be compared with, and the length of each one's last axis.
FileOutputs = Mapping[str, int | None]
# What --part calls the halves of an encoder-decoder.
HALVES = {"encoder": FileKind.ENCODER, "decoder": FileKind.DECODER}


@dataclass(frozen=True)
class Pretrained:
    module: nn.Module
    # The output that `backbone` writes. None for a model with a head, whose outputs are all written.
    exported_output: str | None
    variants: Callable[[], list[Variant]] | None = None
    has_rope: bool = True
    # The class of the checkpoint, if it has a head that the module lacks.
    dropped_head: str | None = None


def load_pretrained(
    name: str, path: Path, part: str | None, file_outputs: FileOutputs, kind: FileKind | None = None
) -> Pretrained:
    """Load a transformers model with eager attention, with random weights if it has none.

    Args:
        name: The folder or id.
        path: Its config.json.
        part: Which part to take, if several have RoPE.
        file_outputs: The outputs that the model must give, which decide its head.
        kind: Which piece to take, where a part is not enough to say.

    Raises:
        UnsupportedError: The model has no RoPE, is quantized, or has no class that gives those outputs.
        RequestError: `part` is missing or unknown, or the model cannot be loaded.
    """
    document, config = read_config(path)
    rope_parts = [candidate for candidate in parts_of(config, document) if candidate.has_rope]
    kind = kind or _half_named_by(part, config)
    if kind and (part is None or part in HALVES):
        # A piece with no RoPE is loaded as a part of the model that has one.
        part = part_in(kind, config, document).name or part_in(FileKind.DECODER, config, document).name
    chosen = _chosen_part(rope_parts, part, config)
    if kind is FileKind.DECODER:
        file_outputs = {"logits": None}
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

    def variants() -> list[Variant]:
        return config_variants(copy.deepcopy(config), document, chosen.name)

    if kind is FileKind.EMBEDDINGS:
        return Pretrained(Embeddings(model), None, has_rope=False)
    if kind is FileKind.VISION_TOWER:
        has_rope = part_in(kind, config, document).has_rope
        if not has_rope or not takes(_submodel(model, chosen), GRID):
            return Pretrained(ImageFeatures(model), None, has_rope=has_rope)
    if kind and config.is_encoder_decoder:
        if kind is FileKind.DECODER:
            return Pretrained(Seq2SeqDecoder(model), None, variants)
        has_rope = part_in(kind, config, document).has_rope
        return Pretrained(model.get_encoder(), MAIN_OUTPUT, variants, has_rope)
    if exported_output != MAIN_OUTPUT:
        return Pretrained(model, exported_output, variants)
    heads = [] if chosen.path else head_classes(config)
    dropped_head = heads[0].__name__ if heads and is_trained else None
    return Pretrained(_submodel(model, chosen), exported_output, variants, dropped_head=dropped_head)


def _half_named_by(part: str | None, config: Any) -> FileKind | None:
    """Return the half of an encoder-decoder that --part names."""
    return HALVES.get(part or "") if config.is_encoder_decoder else None


def head_classes(config: Any) -> list[Any]:
    """Return those of the config's architectures that are a model with a head."""
    import transformers

    names = [name for name in config.architectures or [] if "For" in name or "LMHead" in name]
    return [getattr(transformers, name) for name in names if hasattr(transformers, name)]


def is_generative(config: Any) -> bool:
    """Tell whether the checkpoint's own head generates text."""
    return any(head.can_generate() for head in head_classes(config)[:1])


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
    heads = head_classes(config)
    if _has_logits(head_outputs, config.get_text_config()):
        heads += language_model_classes(config)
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


def language_model_classes(config: Any) -> list[Any]:
    import transformers

    mappings = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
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


def _from_checkpoint(model_class: Any, folder: Path, config: Any) -> Any:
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
