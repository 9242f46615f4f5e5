"""The sizes at which a whole model is compared, from its own RoPE, and the inputs that both sides get."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import psutil

from rope_export.backbones.eager import Backbone
from rope_export.backbones.inputs import Custom, Image, Tokens
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.sizes import Size
from rope_export.graphs.plan import MIN_SEQUENCE_POSITIONS
from rope_export.onnx_files.feeding import (
    GRIDS,
    LENGTHS,
    PAST,
    Feeder,
    Probe,
    dimensions,
    irregular_probes,
    is_position_input,
)
from rope_export.onnx_files.nodes import fed_inputs

LONG, LARGE_GRID = Size(600), Size(34 * 19, (34, 19))
MAX_WINDOW = 4096
# Attention scores in the model, the noise that is added to them, and the runtime's.
COPIES_OF_SCORES = 6
OPTIONAL = ("token_type_ids", "use_cache_branch", "image_sizes", "attention_mask")


class Pairing:
    """A file and the model that it should equal."""

    def __init__(self, backbone: Backbone, model: ir.Model) -> None:
        self.backbone, self.feeder = backbone, Feeder(model)
        self._values = {str(value.name): value for value in fed_inputs(model)}
        inputs = backbone.inputs
        self._mask = inputs.mask if isinstance(inputs, Tokens) else None
        examples = inputs.make(Size(1, (1, 1) if inputs.grid else None))
        names = list(examples)
        strange = [
            name for name, value in self._values.items() if name not in names and not self._is_usual(value)
        ]
        # The file's name for each of the model's inputs. An export without input_names keeps their order.
        self._names = {name: name for name in names if name in self._values}
        for name in names:
            if name not in self._names and strange:
                self._names[name] = strange.pop(0)
        first = self._values.get(self._names.get(names[0], ""))
        if first is not None and len(dimensions(first)) != examples[names[0]].ndim:
            raise RequestError(
                f"The file's input {first.name} is {first.shape}, and the model's {names[0]} has "
                f"{examples[names[0]].ndim} axes.",
                "Name the model that the file was exported from.",
            )
        if strange:
            raise RequestError(
                f"The file has an input {strange[0]} that is none of {', '.join(names)}.",
                "Describe the inputs with rope_export.Custom in file.py:function.",
            )
        self.dropped = [name for name in names if name not in self._names and name != self._mask]
        if isinstance(inputs, Image):
            self.feeder.patch = inputs.patch_size
        # TorchScript's exporter numbers the names that it makes up.
        self._positions = next(
            (name for name in self._values if name.partition(".")[0] == "position_ids"), ""
        )
        self.takes_positions = bool(self._positions) and backbone.takes("position_ids")

    @staticmethod
    def _is_usual(value: ir.Value) -> bool:
        return value.name in OPTIONAL or is_position_input(value) or bool(PAST.search(str(value.name)))

    def probes(self, asked: Sequence[Size], doubtful: Sequence[Size]) -> list[Probe]:
        """Ascending, so that the first to fail is the smallest."""
        grid = self.backbone.inputs.grid
        sizes = [*(asked or ((*GRIDS, LARGE_GRID) if grid else (*LENGTHS, LONG))), *doubtful]
        probes = [self._fitted(Probe(size)) for size in sizes]
        if not grid:
            middle = probes[min(2, len(probes) - 1)].size
            probes += irregular_probes(middle, self._mask in self._names, self.takes_positions)
            probes += map(self._fitted, self._far_probes(bool(asked)))
        in_range = [each for each in dict.fromkeys(probes) if each is probes[0] or self.feeder.reaches(each)]
        return sorted(
            in_range, key=lambda probe: (probe.first_position + probe.size.tokens, probe.size.batch)
        )

    def _far_probes(self, sizes_given: bool) -> Iterator[Probe]:
        ends = [end for each in self.backbone.thresholds for end in (each - 1, each, each + 1, 2 * each)]
        if self.takes_positions:
            context = min(self.backbone.setting("max_position_embeddings") or 2048, MIN_SEQUENCE_POSITIONS)
            size = self._fitted(Probe(Size(16, batch=2))).size
            # Feeder starts each row and each of MRoPE's axes one position later.
            span = size.tokens + size.batch - 1 + 2 * (len(self._values[self._positions].shape or ()) == 3)
            yield from (Probe(size, end - span) for end in (*ends, min(1000, context), context) if end > span)
            ends = [end for end in ends if end <= span]
        window = self.backbone.setting("sliding_window") or 0
        ends += [window + 2] * (0 < window <= MAX_WINDOW)
        if sizes_given:  # the file took them, so its axis of tokens is known even for Custom inputs
            ends = [end for end in ends if self.feeder.fitted(Size(end)).tokens == end]
        yield from (Probe(Size(end)) for end in ends if end > 0)

    def _fitted(self, probe: Probe) -> Probe:
        inputs = self.backbone.inputs
        size = probe.size if isinstance(inputs, Custom) else self.feeder.fitted(probe.size)
        return replace(probe, size=size if inputs.batched else replace(size, batch=1))

    def feeds(self, probe: Probe) -> tuple[Arrays, Arrays]:
        """The file's, and the model's."""
        made, for_file = self.backbone.inputs.make(probe.size), self.feeder.feeds(probe)
        for_model = {}
        if self._mask:
            made[self._mask] = probe.mask.astype(np.int64)
        for name, theirs in self._names.items():
            for_file[theirs] = self._shaped(made[name], for_file[theirs], name == self._mask)
            exact = for_file[theirs] if made[name].dtype.kind == "f" else made[name]
            for_model[name] = exact.astype(made[name].dtype)
        if self.takes_positions:
            for_model["position_ids"] = for_file[self._positions].astype(np.int64)
        return for_file, made | for_model

    @staticmethod
    def _shaped(array: np.ndarray, like: np.ndarray, is_mask: bool) -> np.ndarray:
        if is_mask and like.ndim == 4:
            allowed = np.tri(array.shape[1], dtype=bool) & (array[:, None, None] == 1)
            array = allowed if like.dtype == bool else np.where(allowed, 0, -1e4)
        return array.astype(like.dtype)

    def without_added_mask(self, for_model: Arrays) -> Arrays:
        return {name: array for name, array in for_model.items() if name != self._mask or name in self._names}

    def real_tokens(self, for_model: Arrays) -> np.ndarray | None:
        """`[batch, tokens]`. What a model returns for padding is its own affair."""
        return for_model[self._mask] == 1 if self._mask and self._mask in for_model else None

    def fits_in_memory(self, size: Size) -> bool:
        setting = self.backbone.setting
        per_token = (setting("num_attention_heads") or 16) * size.tokens + (
            setting("intermediate_size") or 4096
        )
        logits = setting("vocab_size") or 0 if hasattr(self.backbone.module, "lm_head") else 0
        needed = 4 * COPIES_OF_SCORES * size.batch * size.tokens * (per_token + logits)
        return needed < 0.7 * psutil.virtual_memory().available
