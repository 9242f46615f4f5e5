"""Makes each step's inputs twice: as the file takes them, and as its model does."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from rope_export.backbones.input_axes import describe, with_own_sizes
from rope_export.backbones.inputs import ENCODER_MASK, SOUND_MASK, Custom, DecoderTokens, Sound, Tokens
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import Decoder, ModelStep
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.float64 import angles_of, phasors_of
from rope_export.core.scenarios import Step, source_length
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.feeding import WINDOWED_MASK, Feeder, arranged, as_table
from rope_export.onnx_files.interface.roles import DESCRIBE_THEM, infer_signature
from rope_export.onnx_files.interface.signature import CONTENT, CacheEntry, Role, Signature, TensorInfo
from rope_export.onnx_files.metadata import recorded_grid
from rope_export.sources.variant import Variant

REMEMBERED_STEPS = 256
# MRoPE has an axis each for time, height and width.
MROPE_AXES = 3


class ModelInputs:
    """Feeds a file with the inputs that its model dictates, and gives the model the same."""

    def __init__(
        self, backbone: Backbone, model: ir.Model, asked: list[Size], confirmed: Signature | None = None
    ) -> None:
        """Pair the file's inputs with the model's.

        Args:
            backbone: The model.
            model: The file's graph.
            asked: The sizes that the user named. Without any, a grid that the file records is taken.
            confirmed: The file's signature, where its limits have been tested already.
        """
        self._backbone = backbone
        self._model = model
        self._description = describe(backbone.inputs)
        if not asked:
            grid = recorded_grid(model)
            if grid:
                asked = [Size(grid[0] * grid[1], grid)]
        signature = with_own_sizes(infer_signature(model, self._description), backbone.inputs, asked)
        if confirmed:
            signature = replace(
                signature, last_position=confirmed.last_position, recycles_cache=confirmed.recycles_cache
            )
        self._signature = signature

        # A user's function may give other values each time, and every run of a step must get the same.
        self._model_arrays = lru_cache(maxsize=REMEMBERED_STEPS)(self._make_model_arrays)
        self._cross_cache = lru_cache(maxsize=REMEMBERED_STEPS)(self._make_cross_cache)
        mask_has_query_axis = any("tokens" in info.axes for info in signature.having(Role.MASK))
        self.feeder = Feeder(
            signature,
            self._file_arrays,
            causal=not mask_has_query_axis or signature.decodes or backbone.causal,
            window=min(backbone.windows, default=None),
            every_layer_slides=backbone.every_layer_slides,
        )

    @property
    def reading_feeder(self) -> Feeder:
        """Return the feeder with which the RoPE and the attention are read. It needs no run of the model."""
        inputs = self._backbone.inputs
        if isinstance(inputs, DecoderTokens):
            return Feeder(infer_signature(self._model), window=self.feeder.window)
        if not isinstance(inputs, Sound) or self._signature.settled:
            return self.feeder
        shortening = {"first_samples": inputs.first_samples, "samples_per_token": inputs.samples_per_token}
        return Feeder(replace(infer_signature(self._model), **shortening))  # type: ignore[arg-type]

    def _make_model_arrays(self, step: Step) -> Arrays:
        """Return the model's inputs for a step, with the user's own values where the step has any."""
        inputs = self._backbone.inputs
        arrays = dict(inputs.make(step.size, step.past))
        if isinstance(inputs, DecoderTokens):
            # A file that fixes the number of the encoder's states may say so in its cache alone.
            lengths = (info.length("source") for info in self._signature.inputs)
            arrays |= inputs.encoded(
                step.size.batch, next(filter(None, lengths), source_length(step.size.batch))
            )
        model_names = {info.name: info.model_name for info in self._signature.inputs if info.model_name}
        users_arrays = {model_names[name]: array for name, array in step.given.items()}
        for info in self._signature.inputs:
            if info.has_channels_last and info.name in step.given:
                users_arrays[model_names[info.name]] = np.moveaxis(step.given[info.name], -1, 1)
        for name, array in users_arrays.items():
            arrays[name] = array if array.dtype.kind == "f" else array.astype(arrays[name].dtype)
        return arrays

    @property
    def dropped(self) -> list[str]:
        """Return the model's inputs that the file lacks. It may do without a mask, if it is never padded."""
        taken = {info.model_name for info in self._signature.inputs}
        inputs = self._backbone.inputs
        dropped = []
        for name, info in self._description.inputs.items():
            if name in taken or info.role in (Role.MASK, Role.ENCODER_MASK):
                continue
            if "source" in info.axes and self._cross_pasts:
                continue
            if not isinstance(inputs, Custom) or inputs.needs(name, taken, self._signature.static):
                dropped.append(name)
        return dropped

    @property
    def takes_positions(self) -> bool:
        return self._describes_positions or self._backbone.takes("position_ids")

    @property
    def takes_padding(self) -> bool:
        return any(info.role == Role.MASK for info in self._description.inputs.values())

    @property
    def _describes_positions(self) -> bool:
        return any(info.role == Role.POSITIONS for info in self._description.inputs.values())

    def _file_arrays(self, step: Step) -> Arrays:
        """Return those of the file's inputs that only the model can give: its content, and cos and sin."""
        model_arrays = self._model_arrays(step)
        given = {}
        for info in self._signature.inputs:
            if info.role in (Role.COS, Role.SIN):
                given[info.name] = self._table(info, step)
            elif info.role in (*CONTENT, Role.ENCODER_MASK) and info.model_name:
                given[info.name] = model_arrays[info.model_name]
            if info.has_channels_last:
                given[info.name] = np.moveaxis(given[info.name], 1, -1)
            if info.role == Role.EMBEDDINGS and given[info.name].dtype.kind == "i":
                given[info.name] = self._embedded(given[info.name], info)
        if self._cross_pasts and not self._signature.takes_encoder_states:
            given |= self._cross_cache(step.size.batch)
        return given

    @property
    def _cross_pasts(self) -> list[CacheEntry]:
        is_decoder_half = isinstance(self._backbone.inputs, DecoderTokens)
        return [entry for entry in self._signature.cache if is_decoder_half and entry.is_cross and entry.past]

    def _make_cross_cache(self, batch: int) -> Arrays:
        """Return cross-attention's keys and values, for a file that leaves it to another to make them."""
        step = Step(Size(1, batch=batch))
        decoder = Decoder(self._backbone, keeps_cache=True)
        decoder.run(ModelStep(step, self._model_arrays(step)))
        cached = {str(entry.past): decoder.cached(entry.layer, entry.kind) for entry in self._cross_pasts}
        return {name: array for name, array in cached.items() if array is not None}

    def _embedded(self, ids: np.ndarray, info: TensorInfo) -> np.ndarray:
        """Return the model's embeddings of these token ids."""
        if not hasattr(self._backbone.module, "get_input_embeddings"):
            raise RequestError(f"The file takes {info.name}, and the model takes token ids.", DESCRIBE_THEM)
        with torch.no_grad():
            return self._backbone.module.get_input_embeddings()(torch.from_numpy(ids)).numpy()  # type: ignore[operator]

    def _table(self, info: TensorInfo, step: Step) -> np.ndarray:
        """Return a cos or sin input, with a column for each pair, or as the model's rotary module has it."""
        variant = self._variant_for(info)
        rope = variant.rope
        width = info.shape[-1]
        positions = step.positions_on(rope.axis_count)
        if width == rope.layout.pairs:
            phasors = phasors_of(rope, angles_of(rope, positions.astype(np.float64), step.length))
            return as_table(phasors.real if info.role == Role.COS else phasors.imag, info)

        position_ids = torch.from_numpy(positions if rope.axis_count > 1 else positions[0])
        layer_arguments = [variant.layer_type] if variant.layer_type else []
        rotary = self._backbone.rotary_modules()[0]
        tables = rotary(torch.zeros(1), position_ids, *layer_arguments)
        if not isinstance(tables, tuple) or (width and tables[0].shape[-1] != width):
            raise RequestError(
                f"{info.name} has {width} columns, and the model rotates {rope.layout.width}.", DESCRIBE_THEM
            )
        table = tables[1] if info.role == Role.SIN else tables[0]
        return as_table(table.numpy(), info)

    def _variant_for(self, info: TensorInfo) -> Variant:
        """Return the RoPE that a cos or sin input is for. Among several, the input's name decides."""
        variants = [variant for variant in self._backbone.variants if not variant.rope.two_dimensional]
        if len(variants) > 1 and len({info.name for info in self._signature.having(info.role)}) > 1:
            slides = any(word in info.name.lower() for word in WINDOWED_MASK)
            variants = [
                variant for variant in variants if (variant.layer_type == "sliding_attention") == slides
            ]
        if len(variants) != 1:
            raise RequestError(
                f"The file takes {info.name}, and which RoPE that is for is not known.", DESCRIBE_THEM
            )
        return variants[0]

    def model_step(self, step: Step, feeds: Arrays) -> ModelStep:
        """Return the step as the model takes it.

        Content comes from the file's own feeds, so that both sides get it rounded alike.
        """
        model_arrays = self._model_arrays(step)
        file_inputs = {info.model_name: info for info in self._signature.inputs}
        inputs = {}
        for name, described in self._description.inputs.items():
            info = file_inputs.get(name)
            example = model_arrays[name]
            if info is None and self._is_mask_of_others(name):
                inputs[name] = np.ones_like(example)
            elif described.role == Role.MASK:
                inputs[name] = step.real_tokens.astype(example.dtype)
            elif described.role == Role.POSITIONS:
                positions = self._positions(step)
                shape = np.broadcast_shapes(positions.shape, example.shape)
                inputs[name] = np.broadcast_to(positions, shape).astype(example.dtype)
            elif info and info.has_channels_last:
                inputs[name] = np.moveaxis(feeds[info.name], -1, 1).astype(example.dtype)
            elif info and info.role == Role.EMBEDDINGS and self._backbone.takes("inputs_embeds"):
                inputs["inputs_embeds"] = feeds[info.name].astype(np.float32)
            elif info and example.dtype.kind == "f":
                inputs[name] = feeds[info.name].astype(example.dtype)
            else:
                inputs[name] = example
        return ModelStep(step, inputs, self._keyword_arguments(step))

    def _is_mask_of_others(self, name: str) -> bool:
        """Tell whether an input masks samples or an encoder's states, and not the step's tokens."""
        inputs = self._backbone.inputs
        if isinstance(inputs, DecoderTokens):
            return name == ENCODER_MASK
        return isinstance(inputs, Sound) and name == SOUND_MASK

    def _keyword_arguments(self, step: Step) -> dict[str, Any]:
        """Return what the model needs besides its described inputs: positions, and requests for outputs."""
        signature = self._signature
        keywords: dict[str, Any] = {}
        file_has_positions = signature.having(Role.POSITIONS, Role.COS) or signature.decodes
        if file_has_positions and not self._describes_positions and self._backbone.takes("position_ids"):
            keywords["position_ids"] = self._positions(step)

        is_from_transformers = hasattr(self._backbone.module, "base_model_prefix")
        if is_from_transformers:
            for kind in ("hidden_states", "attentions"):
                if any(kind in info.name for info in signature.outputs):
                    keywords[f"output_{kind}"] = True
        return keywords

    def _positions(self, step: Step) -> np.ndarray:
        """Return the positions as the file was given them, in the axes that transformers' models take."""
        position_inputs = self._signature.having(Role.POSITIONS, Role.COS)
        if not position_inputs:
            return step.positions_on(1)[0]

        info = position_inputs[0]
        axis_count = self._axis_count(info)
        positions = step.positions_on(axis_count)
        if "batch" not in info.axes or info.length("batch") == 1:
            # The file's input has one row, which every sample shares.
            positions = positions[:, :1].repeat(step.size.batch, axis=1)

        if info.role == Role.POSITIONS and info.axes[-1] == "axes":
            other_axes = len(info.axes) - 1
            shape = (*positions.shape[3 - other_axes :], axis_count)
            return arranged(positions, ("axes", "batch", "tokens"), info, shape)
        return positions if axis_count > 1 else positions[0]

    def _axis_count(self, info: TensorInfo) -> int:
        """Return how many coordinates each position has behind this input."""
        if info.role == Role.COS:
            return self._variant_for(info).rope.axis_count
        if "axes" in info.axes:
            return info.length("axes") or MROPE_AXES
        return 1

    def without_mask(self, given: ModelStep) -> ModelStep | None:
        """Return the step with no mask, if the file may have been traced so and that matters, or else None.

        Given no mask, transformers takes a gap in the positions for the start of another sequence.
        """
        inputs = self._backbone.inputs
        signature = self._signature
        if (
            not isinstance(inputs, Tokens)
            or signature.having(Role.MASK)
            or signature.decodes
            or given.step.positions is None
        ):
            return None
        unmasked = {name: array for name, array in given.inputs.items() if name != inputs.mask}
        return replace(given, inputs=unmasked)
