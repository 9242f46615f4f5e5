"""Tells from a file's inputs and outputs whether it is a whole model, or one part of a split model."""

from collections.abc import Sequence
from dataclasses import dataclass

from rope_export.onnx_files.interface.file_kinds import RESULT_NAME
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo
from rope_export.sources.variant import Upstream


@dataclass(frozen=True)
class Extent:
    """How much of a model a file holds."""

    # Whether the file takes the model's own input, and whether it gives the model's own result.
    has_start: bool
    has_end: bool
    # The numbers in the names of its cached keys.
    cache_layers: tuple[int, ...] = ()
    # Whether the config counts all of the layers that a file could have.
    is_counted: bool = True

    @property
    def is_whole(self) -> bool:
        return self.has_start and self.has_end

    def layers_among(self, indices: Sequence[int], count: int) -> Sequence[int]:
        """Return which `count` of the model's layers the part has, or none if nothing says."""
        if count > len(indices):
            return ()
        # Each part may number its cache from 0, so only a later number tells.
        is_numbered = len(self.cache_layers) == count and set(self.cache_layers) <= set(indices)
        if is_numbered and self.cache_layers[0] > indices[0]:
            return self.cache_layers
        if self.has_start:
            return indices[:count]
        return indices[-count:] if self.has_end else ()


def extent_of(signature: Signature, upstream: Upstream) -> Extent:
    """Return how much of this transformers model the file holds."""
    config = upstream.config
    if upstream.is_decoder_half is not None:
        return Extent(has_start=True, has_end=True)
    if getattr(config, "is_encoder_decoder", False):
        # The config counts the layers of one half, and the file may be the other.
        return Extent(has_start=False, has_end=False, is_counted=False)

    cache_layers = tuple(sorted({entry.layer for entry in signature.cache if entry.kind == "key"}))
    # A later part may call the hidden states that it takes inputs_embeds.
    may_have_first_layer = not cache_layers or cache_layers[0] == 0
    takes_embeddings = bool(signature.having(Role.EMBEDDINGS)) and may_have_first_layer
    takes_patches = signature.layout_inputs is not None
    has_start = takes_embeddings or takes_patches or bool(signature.having(Role.IDS, Role.PIXELS))

    outputs = [info for info in signature.outputs if info.role == Role.OUTPUT]
    returns_hidden_state = any(
        _is_hidden_state(info, getattr(config, "hidden_size", None)) for info in outputs
    )
    has_end = any(RESULT_NAME.search(info.name) for info in outputs) or not returns_hidden_state
    return Extent(has_start, has_end, cache_layers)


def _is_hidden_state(info: TensorInfo, hidden_size: int | None) -> bool:
    """Tell whether an output may have a vector of the model's width for each token or patch."""
    return len(info.shape) > 2 and (info.shape[-1] is None or hidden_size in info.shape[1:])
