"""Wraps the pieces of a transformers model that become files of their own, so that each runs by itself."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import takes
from rope_export.backbones.inputs import Custom, DecoderTokens, Tokens
from rope_export.core.errors import UnsupportedError, summary
from rope_export.core.sizes import Size

EMBEDDINGS = "inputs_embeds"
IMAGE_FEATURES = "image_features"
TEXT_ALONE = "--part text writes a folder for text alone."


class Embeddings(nn.Module):
    """Gives the embeddings of token ids, which a decoder takes with an image's features among them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embeddings = model.get_input_embeddings()
        self.inputs = Tokens(self.embeddings.num_embeddings, mask=None)

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        return {EMBEDDINGS: self.embeddings(input_ids)}


class ImageFeatures(nn.Module):
    """Gives what a vision-language model puts in the place of an image's tokens."""

    def __init__(self, model: Any) -> None:
        """Find by trial how the model takes images of the size that its config states.

        Raises:
            UnsupportedError: It needs more than their pixels.
        """
        super().__init__()
        self.model = model
        side = getattr(model.config.vision_config, "image_size", None)
        if not isinstance(side, int):
            raise UnsupportedError("The config of its vision tower gives no image_size.", TEXT_ALONE)

        causes = []
        # Some take the images of each prompt on an axis of their own. The graph then takes one prompt's.
        for prompts in ((), (1,)):
            make = partial(_pixels, prompts, side)
            try:
                with torch.no_grad():
                    features = model.get_image_features(**make(Size(1))).pooler_output
            except Exception as error:  # a model raises whatever its code does
                causes.append(summary(error))
            else:
                # A list is made in a Python loop over the images.
                self.inputs = Custom(make, batched=isinstance(features, Tensor))
                return
        raise UnsupportedError(
            f"Its vision tower does not run on pixel_values alone. {causes[0]}", TEXT_ALONE
        )

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        features = self.model.get_image_features(pixel_values=pixel_values).pooler_output
        return {IMAGE_FEATURES: features if isinstance(features, Tensor) else torch.stack(list(features))}


def _pixels(prompts: tuple[int, ...], side: int, size: Size) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(*prompts, size.batch, 3, side, side)}


@dataclass
class _Encoded:
    """What an encoder-decoder reads of its encoder's result."""

    last_hidden_state: Tensor
    attention_mask: Tensor | None
    hidden_states: None = None
    attentions: None = None


@dataclass
class _Decoded:
    logits: Tensor
    cache: Any


class Seq2SeqDecoder(nn.Module):
    """Runs an encoder-decoder's decoder and head on the encoder's states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.get_decoder().config
        encoder = model.get_encoder()
        self.inputs = DecoderTokens(
            model.get_decoder().get_input_embeddings().num_embeddings,
            state_width=encoder.config.get_text_config().hidden_size,
            pads_states=takes(encoder, "input_ids"),
        )

    def forward(
        self,
        input_ids: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = False,
    ) -> _Decoded:
        if attention_mask is None:
            # With no mask, some decoders take a token for padding by its id.
            past = 0 if cache is None else cache.get_seq_length()
            attention_mask = input_ids.new_ones(input_ids.shape[0], past + input_ids.shape[1])
        result = self.model(
            attention_mask=encoder_attention_mask,
            encoder_outputs=_Encoded(encoder_hidden_states, encoder_attention_mask),
            decoder_input_ids=input_ids,
            decoder_attention_mask=attention_mask,
            decoder_position_ids=position_ids,
            cache=cache,
            use_cache=use_cache,
        )
        return _Decoded(result.logits, result.cache)
