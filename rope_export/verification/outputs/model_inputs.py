"""The inputs that a model dictates to its file, and the same step as the model takes it."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from rope_export.backbones.input_axes import describe, with_own_sizes
from rope_export.backbones.inputs import Custom, Tokens
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.decoding import ModelStep
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.float64 import angles_of, phasors_of
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.feeding import WINDOWED_MASK, Feeder, arranged, as_table
from rope_export.onnx_files.interface.roles import DESCRIBE_THEM, infer_signature
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo
from rope_export.onnx_files.metadata import recorded_grid
from rope_export.sources.variant import Variant


class ModelInputs:
    def __init__(
        self, backbone: Backbone, model: ir.Model, asked: list[Size], confirmed: Signature | None = None
    ) -> None:
        """`confirmed` is the file's signature, where its limits have been tested already."""
        self._backbone = backbone
        self._description = describe(backbone.inputs)
        if not asked and (grid := recorded_grid(model)):
            asked = [Size(grid[0] * grid[1], grid)]
        signature = with_own_sizes(infer_signature(model, self._description), backbone.inputs, asked)
        if confirmed:
            signature = replace(
                signature, last_position=confirmed.last_position, recycles_cache=confirmed.recycles_cache
            )
        self._signature = signature
        # A user's function may give other values each time, and every run of a step must get the same.
        self._made = lru_cache(maxsize=256)(self._make)
        has_queries = any("tokens" in info.axes for info in signature.having(Role.MASK))
        self.feeder = Feeder(
            signature,
            self._given,
            causal=not has_queries or signature.decodes or backbone.causal,
            window=min(backbone.windows, default=None),
            every_layer_slides=backbone.every_layer_slides,
        )

    def _make(self, step: Step) -> Arrays:
        made = self._backbone.inputs.make(step.size, step.past)
        names = {info.name: info.model_name for info in self._signature.inputs if info.model_name}
        given = {names[name]: array for name, array in step.given.items()}
        return made | {
            name: x if x.dtype.kind == "f" else x.astype(made[name].dtype) for name, x in given.items()
        }

    @property
    def dropped(self) -> list[str]:
        """The model's inputs that the file lacks. It may do without a mask, if it is never padded."""
        taken = {info.model_name for info in self._signature.inputs}
        inputs = self._backbone.inputs
        return [
            name
            for name, info in self._description.inputs.items()
            if name not in taken and info.role != Role.MASK
            if not isinstance(inputs, Custom) or inputs.needs(name, taken, self._signature.static)
        ]

    @property
    def takes_positions(self) -> bool:
        return self._positions_name is not None or self._backbone.takes("position_ids")

    @property
    def takes_padding(self) -> bool:
        return any(info.role == Role.MASK for info in self._description.inputs.values())

    @property
    def _positions_name(self) -> str | None:
        return next(
            (name for name, info in self._description.inputs.items() if info.role == Role.POSITIONS), None
        )

    def _given(self, step: Step) -> Arrays:
        made = self._made(step)
        given = {}
        for info in self._signature.inputs:
            if info.role in (Role.COS, Role.SIN):
                given[info.name] = self._table(info, step)
            elif info.role in CONTENT and info.model_name:
                given[info.name] = made[info.model_name]
            if info.role == Role.EMBEDDINGS and given[info.name].dtype.kind == "i":
                given[info.name] = self._embedded(given[info.name], info)
        return given

    def _embedded(self, ids: np.ndarray, info: TensorInfo) -> np.ndarray:
        if not hasattr(self._backbone.module, "get_input_embeddings"):
            raise RequestError(f"The file takes {info.name}, and the model takes token ids.", DESCRIBE_THEM)
        with torch.no_grad():
            return self._backbone.module.get_input_embeddings()(torch.from_numpy(ids)).numpy()  # type: ignore[operator]

    def _table(self, info: TensorInfo, step: Step) -> np.ndarray:
        """One column for each pair, or the columns of the model's own rotary module."""
        variant = self._variant_for(info)
        rope = variant.rope
        width = info.shape[-1]
        positions = step.positions_on(rope.axis_count)
        if width == rope.layout.pairs:
            phasors = phasors_of(rope, angles_of(rope, positions.astype(np.float64), step.length))
            return as_table(phasors.real if info.role == Role.COS else phasors.imag, info)
        ids = torch.from_numpy(positions if rope.axis_count > 1 else positions[0])
        extra = [variant.layer_type] if variant.layer_type else []
        tables = self._backbone.rotary_modules()[0](torch.zeros(1), ids, *extra)
        if not isinstance(tables, tuple) or tables[0].shape[-1] != (width or tables[0].shape[-1]):
            raise RequestError(
                f"{info.name} has {width} columns, and the model rotates {rope.layout.width}.", DESCRIBE_THEM
            )
        return as_table(tables[info.role == Role.SIN].numpy(), info)

    def _variant_for(self, info: TensorInfo) -> Variant:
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
        """Content comes from the file's own feeds, so that both sides get it rounded alike."""
        signature = self._signature
        made = self._made(step)
        inputs = {}
        more = dict[str, Any]()
        by_name = {info.model_name: info for info in signature.inputs}
        for name, described in self._description.inputs.items():
            info = by_name.get(name)
            example = made[name]
            if described.role == Role.MASK:
                inputs[name] = step.real_tokens.astype(example.dtype)
            elif described.role == Role.POSITIONS:
                positions = self._positions(step)
                inputs[name] = np.broadcast_to(
                    positions, np.broadcast_shapes(positions.shape, example.shape)
                ).astype(example.dtype)
            elif info and info.role == Role.EMBEDDINGS and self._backbone.takes("inputs_embeds"):
                inputs["inputs_embeds"] = feeds[info.name].astype(np.float32)
            else:
                inputs[name] = (
                    feeds[info.name].astype(example.dtype) if info and example.dtype.kind == "f" else example
                )
        given_positions = signature.having(Role.POSITIONS, Role.COS) or signature.decodes
        if given_positions and self._positions_name is None and self._backbone.takes("position_ids"):
            more["position_ids"] = self._positions(step)
        if hasattr(self._backbone.module, "base_model_prefix"):  # a model of transformers' own
            names = " ".join(info.name for info in signature.outputs)
            more |= {f"output_{kind}": True for kind in ("hidden_states", "attentions") if kind in names}
        return ModelStep(step, inputs, more)

    def _positions(self, step: Step) -> np.ndarray:
        """As the file was given them, in the axes that transformers' models take."""
        info = next(iter(self._signature.having(Role.POSITIONS, Role.COS)), None)
        count = (info.length("axes") or 3) if info and "axes" in info.axes else 1
        if info and info.role == Role.COS:
            count = self._variant_for(info).rope.axis_count
        positions = step.positions_on(count)
        if info and ("batch" not in info.axes or info.length("batch") == 1):
            positions = positions[:, :1].repeat(step.size.batch, axis=1)
        if info and info.role == Role.POSITIONS and info.axes[-1] == "axes":
            shape = (*positions.shape[3 - len(info.axes) + 1 :], count)
            return arranged(positions, ("axes", "batch", "tokens"), info, shape)
        return positions if count > 1 else positions[0]

    def without_mask(self, given: ModelStep) -> ModelStep | None:
        """Given no mask, transformers takes a gap in the positions for the start of another sequence."""
        inputs = self._backbone.inputs
        signature = self._signature
        if (
            not isinstance(inputs, Tokens)
            or signature.having(Role.MASK)
            or signature.decodes
            or given.step.positions is None
        ):
            return None
        return ModelStep(
            given.step, {name: x for name, x in given.inputs.items() if name != inputs.mask}, given.more
        )
