"""Shows that a vision-language model is no more than its embeddings, its tower and its decoder."""

from typing import Any

import torch
from torch import Tensor

from rope_export.backbones.calling import call, named_tensors, takes
from rope_export.backbones.model_pieces import IMAGE_FEATURES, TEXT_ALONE
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.vision_towers import GRID, PIXELS
from rope_export.core.errors import UnsupportedError, summary
from rope_export.core.sizes import Size
from rope_export.sources.upstream.quiet import quiet_transformers

TRIAL_SIZE = Size(24, (4, 6))
# This id is no image's or video's marker in any vocabulary.
TEXT_TOKEN = 5
TEXT_TOKENS = 3


def require_separable(decoder: Backbone, tower: Backbone) -> None:
    """Raise UnsupportedError unless the decoder needs nothing of an image but features among its embeddings.

    Some models add more features in later layers, or let an image's tokens see each other. Their three files
    would each be right, and together give wrong numbers.
    """
    try:
        with quiet_transformers(), torch.no_grad():
            whole, from_pieces = _logits_both_ways(decoder.module, tower)
    except Exception as error:  # a model raises whatever its code does
        raise UnsupportedError(
            f"Its tower's result could not be put among its embeddings. {summary(error)}", TEXT_ALONE
        ) from error
    # The same kernels get the same numbers in both runs, so any difference is the model's own.
    if not torch.allclose(whole, from_pieces, rtol=1e-6, atol=1e-6):
        raise UnsupportedError(
            "Its decoder takes more from an image than embeddings and positions, such as a mask or "
            "features for later layers.",
            TEXT_ALONE,
        )


def _logits_both_ways(model: Any, tower: Backbone) -> tuple[Tensor, Tensor]:
    """Return the logits for a prompt with an image: from the whole model, and from its three pieces."""
    arrays = {name: torch.tensor(array) for name, array in tower.inputs.make(TRIAL_SIZE).items()}
    results = named_tensors(call(tower.module, arrays))
    features = results.get(IMAGE_FEATURES, results.get("pooler_output"))
    assert features is not None
    features = features.flatten(0, -2)

    image_token = model.config.image_token_id
    text = [TEXT_TOKEN] * TEXT_TOKENS
    ids = torch.tensor([[*text, *[image_token] * len(features), *text]])
    is_image = ids == image_token
    offered = {
        "image_grid_thw": arrays.get(GRID),
        "mm_token_type_ids": is_image.long(),
        "token_type_ids": is_image.long(),
    }
    image_inputs = {
        name: value for name, value in offered.items() if value is not None and takes(model, name)
    }

    given: dict[str, Any] = {}
    mask = torch.ones_like(ids)
    with model.get_decoder().register_forward_pre_hook(
        lambda _, __, kwargs: given.update(kwargs), with_kwargs=True
    ):
        whole = model(input_ids=ids, attention_mask=mask, pixel_values=arrays[PIXELS], **image_inputs).logits

    embeddings = model.get_input_embeddings()(ids.masked_fill(is_image, 0))
    embeddings[is_image] = features
    return whole, model(
        inputs_embeds=embeddings, attention_mask=mask, position_ids=given.get("position_ids")
    ).logits
