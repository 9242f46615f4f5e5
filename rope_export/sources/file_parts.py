"""Works out which part of a config a file was exported from, and whether that part has a RoPE."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rope_export.core.errors import RequestError
from rope_export.onnx_files.interface.file_kinds import FileKind
from rope_export.sources.config_file import auto_config
from rope_export.sources.resolve import config_document, is_transformers_config

if TYPE_CHECKING:
    from rope_export.sources.model_config import Part

# The words in the name of the config's part that a file of each kind is.
PART_NAMES = {
    FileKind.VISION_TOWER: "vision|visual|image",
    FileKind.AUDIO_ENCODER: "audio|speech",
}


@dataclass(frozen=True)
class FilePart:
    # What --part would say. None leaves the choice to the loader, which takes a model's only part with RoPE,
    # and asks for --part if there are several.
    name: str | None = None
    has_rope: bool = True


def part_of(kind: FileKind, source: object) -> FilePart:
    """Return the part of a source that a file of this kind is. Only transformers' configs have parts.

    Raises:
        RequestError: The source's config cannot be read.
    """
    if kind in (FileKind.EMBEDDINGS, FileKind.NO_ATTENTION):
        return FilePart(has_rope=False)
    document = config_document(source)
    if document is None or not is_transformers_config(document):
        return FilePart()
    try:
        return part_in(kind, auto_config(document), document)
    except RequestError as error:
        raise error.within(source) from error


def part_in(kind: FileKind, config: Any, document: Mapping[str, Any]) -> FilePart:
    """Do what `part_of` does for a config that is loaded. `document` is its JSON."""
    from rope_export.sources.model_config import parts_of  # it imports torch

    parts = list(parts_of(config, document))
    with_rope = [part for part in parts if part.has_rope]
    if not with_rope:
        return FilePart(has_rope=False)

    own_parts = _named(parts, PART_NAMES[kind]) if kind in PART_NAMES else []
    if config.is_encoder_decoder and kind is not FileKind.DECODER and not own_parts:
        own_parts = _named(parts, r"^encoder\.text$") or _named(parts, "^encoder$")
    if own_parts:
        candidates = [part for part in own_parts if part.has_rope]
        if not candidates:
            return FilePart(has_rope=False)
    elif config.is_encoder_decoder:
        candidates = [part for part in with_rope if not part.name.startswith("encoder")]
    elif kind in PART_NAMES:
        candidates = []
    else:
        candidates = _named(with_rope, "^text$") or _named(with_rope, "text$")
    is_a_choice = len(with_rope) > 1 and len(candidates) == 1
    return FilePart(candidates[0].name if is_a_choice else None)


def _named(parts: list["Part"], pattern: str) -> list["Part"]:
    return [part for part in parts if re.search(pattern, part.name)]
