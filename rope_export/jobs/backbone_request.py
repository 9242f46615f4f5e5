"""The options of `backbone`, checked before torch is imported or a model is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rope_export.core.dtypes import BF16, DType, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError, choose
from rope_export.core.images import ImageEnds, parse_layers
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.request.against import require_usable_min_snr
from rope_export.request.gate import Gate
from rope_export.request.options import FOLDER_TARGET, BackboneOptions, several
from rope_export.request.sizes import FixedSizes
from rope_export.rewrite.quantized.weight_quantizing import BITS
from rope_export.sources.hub import located
from rope_export.sources.preprocessing import asked_normalization
from rope_export.system.output_folder import names_folder


@dataclass(frozen=True)
class Piece:
    """What one file of a folder holds, beyond what the options say."""

    kind: FileKind | None = None
    keeps_head: bool = False
    # Whether a decoder takes inputs_embeds even if it could take token ids.
    takes_embeddings: bool = False
    # The file's name in the report, and that of its external data.
    label: str | None = None
    data_name: str | None = None


@dataclass(frozen=True)
class BackboneRequest:
    options: BackboneOptions
    gate: Gate
    dtype: DType
    sizes: FixedSizes
    piece: Piece = Piece()

    @classmethod
    def of(cls, options: BackboneOptions) -> Self:
        """Parse the options. Raises RequestError if they do not go together."""
        is_for_onnxruntime = options.quantize or (options.output is not None and names_folder(options.output))
        if options.target is None and is_for_onnxruntime:
            options = replace(options, target=FOLDER_TARGET)
        if options.quantize is not None:
            options = replace(options, quantize=choose("--quantize", options.quantize, BITS))
        gate = Gate.of(options)
        if gate.target.group_query:
            options = replace(options, cache=True)
        request = cls(options, gate, parse_dtype(options.dtype), FixedSizes.of(options))
        request._require_consistent()
        return request

    @property
    def output(self) -> Path | None:
        return None if self.options.output is None else Path(self.options.output)

    def image_ends(self) -> ImageEnds:
        """Return what --normalize and --layers ask for. Raises RequestError if that cannot be read."""
        options = self.options
        layers = parse_layers(several(options.layers))
        if options.normalize is None:
            return ImageEnds(layers=layers)
        source = located(options.model, options.revision, options.subfolder)
        return ImageEnds(asked_normalization(options.normalize, source), layers)

    def _require_consistent(self) -> None:
        gate = self.gate
        sizes = self.sizes
        has_cache = self.options.cache
        where = f"Target {gate.target.name} on {gate.provider.name}"
        if not gate.has_dtype(self.dtype):
            raise UnsupportedError(f"{where} has no {self.dtype.name}.", "Use fp32 or fp16.")
        if (sizes.batch or 1) > 1 and not gate.target.batches:
            raise UnsupportedError(
                f"Target {gate.target.name} runs a model on one image at a time.", "Leave out --batch."
            )
        if gate.static and not sizes.is_fixed and (has_cache or not self.options.inputs):
            raise RequestError(
                f"{where} takes fixed sizes only.",
                "Add --length N and --past N." if has_cache else "Add --image-size, --grid or --length.",
            )
        if gate.target.group_query and (sizes.past or sizes.is_fixed):
            raise RequestError(
                f"Target {gate.target.name} takes no fixed sizes.", "Leave out --length, --past and --batch."
            )
        if self.options.quantize and (not gate.target.runtime_operators or self.dtype == BF16):
            raise UnsupportedError(
                "--quantize makes onnxruntime's MatMulNBits, which needs that runtime and fp32 or fp16.",
                "Use --target onnxruntime or genai, and one of those types.",
            )
        if self.options.min_snr is not None:
            require_usable_min_snr(self.options.min_snr, rope_only=False)
            if not self.options.quantize:
                raise RequestError("--min-snr is a limit on what quantization loses.", "Add --quantize.")
        is_folder = self.options.output is not None and names_folder(self.options.output)
        if self.image_ends() and is_folder:
            raise RequestError(
                "With --layers or --normalize, a folder's config and preprocessor would not suit it.",
                "Name a file with -o.",
            )
        if sizes.past and not has_cache:
            raise RequestError("--past is the length of a decoder's cache.", "Add --cache.")
        if has_cache and sizes.length and not sizes.past:
            raise RequestError(
                "With its past fixed at 0, a decoder could not generate.",
                "Add --past N: the most tokens that come before a step.",
            )
