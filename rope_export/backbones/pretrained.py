"""A MODEL that is a Hugging Face folder or id. Remote code never runs."""

import functools
import math
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from rope_export.core.errors import RequestError, UnsupportedError, brief, choose, summary
from rope_export.core.files import WEIGHT_FILES, read_text
from rope_export.sources.config_file import auto_config, parse_json
from rope_export.sources.dropped_keys import require_nothing_dropped
from rope_export.sources.model_config import Part, parts_of
from rope_export.sources.resolve import config_path
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.upstream.skeleton import model_classes

RANDOM_WEIGHTS = (
    "The model has no weights, so it was given seeded random ones, scaled so that RoPE matters. "
    "The graph's structure is tested; it is not the trained model."
)
# The eager model, the exported one, and the runtime's.
COPIES_IN_MEMORY = 3


def load_pretrained(name: str, part: str | None, logits: bool | int) -> tuple[nn.Module, list[str]]:
    if Path(name).is_file() and any(map(Path(name).match, WEIGHT_FILES)):
        raise RequestError("That is a file of weights.", "Name the folder that holds it and its config.json.")
    path = config_path(name)
    document = parse_json(read_text(path))
    config = auto_config(document)
    require_nothing_dropped(document, config)
    chosen = _chosen_part([each for each in parts_of(config, document) if each.has_rope], part, config)
    if not isinstance(logits, bool):
        text = config.get_text_config()
        logits = logits == getattr(text, "vocab_size", None) != getattr(text, "hidden_size", None)
    local = Path(name).exists()
    name = str(path.parent) if local and path.name == "config.json" else name
    has_weights = not local or (
        Path(name).is_dir() and any(any(Path(name).glob(each)) for each in WEIGHT_FILES)
    )
    if has_weights and document.get("quantization_config"):
        raise UnsupportedError("The checkpoint is quantized.", "Give the model with its float weights.")
    with quiet_transformers():
        model_class = _model_class(config, logits)
        try:
            _require_room(model_class, config)
            model = _loaded(model_class, name, config) if has_weights else _initialised(model_class, config)
        except RequestError:
            raise
        except Exception as error:  # safetensors, the Hub and each model raise their own kinds
            raise RequestError(
                f"transformers cannot load the model. {summary(error)}",
                "Check that its weights are whole and not Git LFS pointers, and that they match its config.",
            ) from error
    return model if logits else _submodel(model, chosen), [] if has_weights else [RANDOM_WEIGHTS]


def _chosen_part(parts: list[Part], wanted: str | None, config: Any) -> Part:
    names = [each.name for each in parts]
    if not parts:
        raise UnsupportedError(
            f"model_type = {config.model_type!r} declares no RoPE.", "Name a model with RoPE."
        )
    if wanted is None and len(parts) > 1:
        raise RequestError(
            f"It has {len(parts)} parts with RoPE.", f"Choose with --part {' or '.join(names)}."
        )
    return parts[0 if wanted is None else names.index(choose("--part", wanted, names))]


def _model_class(config: Any, logits: bool) -> Any:
    import transformers as t

    heads = (
        t.MODEL_FOR_CAUSAL_LM_MAPPING,
        t.MODEL_FOR_MASKED_LM_MAPPING,
        t.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    if logits and (
        declared := [name for name in config.architectures or [] if "For" in name and hasattr(t, name)]
    ):
        return getattr(t, declared[0])
    classes = [
        mapping[type(config)]
        for mapping in (heads if logits else [t.MODEL_MAPPING])
        if type(config) in mapping
    ]
    classes += (
        []
        if logits
        else [each for each in model_classes(type(config)) if issubclass(each, t.PreTrainedModel)]
    )
    if not classes:
        raise UnsupportedError(
            f"transformers has no model of type {config.model_type!r}{' that gives logits' * logits}.",
            "Build the model in a file, and pass file.py:function.",
        )
    return classes[0]


def _require_room(model_class: Any, config: Any) -> None:
    with torch.device("meta"):
        size = 4 * model_class._from_config(config, attn_implementation="eager").num_parameters()
    if COPIES_IN_MEMORY * size > (memory := psutil.virtual_memory().total):
        raise RequestError(
            f"Its fp32 weights take {size / 1e9:.1f} GB, and comparing needs {COPIES_IN_MEMORY} times that. "
            f"This machine has {memory / 1e9:.0f} GB.",
            "Use a larger machine, or `rope-export verify` for its RoPE alone.",
        )


def _loaded(model_class: Any, name: str, config: Any) -> nn.Module:
    model, account = model_class.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    # transformers would fill the gaps with random numbers. A pooler plays no part in the hidden state.
    if missing := sorted(key for key in account["missing_keys"] if "pooler" not in key):
        raise RequestError(
            f"The checkpoint lacks {brief(missing)}.", "Give a whole checkpoint of this model."
        )
    return model


def _initialised(model_class: Any, config: Any) -> nn.Module:
    """transformers' own small weights make attention uniform, and then RoPE changes almost nothing."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.dim() > 1:
                    fan_in = weight.shape[-1] if weight.dim() == 3 else math.prod(weight.shape[1:])
                    weight.normal_(0, fan_in**-0.5)
                elif name.startswith(("lambda", "gamma")):  # LayerScale starts near 0
                    weight.fill_(1)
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
