"""Reads genai_config.json, which tells onnxruntime-genai how to run the files of a folder."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rope_export.core.errors import RequestError, brief
from rope_export.core.sizes import MAX_POSITIONS
from rope_export.sources.config_file import json_object
from rope_export.sources.text_file import read_text

GENAI_CONFIG = "genai_config.json"
# WebGPU's and TensorRT-RTX's options for the row at which longrope's long table follows the short one.
JOINED_TABLE_OPTIONS = {
    "webgpu": "multiRotaryCacheConcatOffset",
    "nvtensorrtrtx": "multi_rotary_cache_concat_offset",
}
MEND_IT = "Mend it, or build the folder again."


@dataclass(frozen=True)
class GenaiConfig:
    path: Path
    document: dict[str, Any]
    # The most tokens that genai gives the decoder.
    context_length: int
    # Every file that it names, and those of them that are the decoder.
    files: tuple[Path, ...]
    decoder_files: tuple[Path, ...]
    # The row at which the long table starts, if the provider is told that two are joined.
    long_table_start: int | None

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Read the folder's genai_config.json, if it has one. Raises RequestError if that is damaged."""
        path = folder / GENAI_CONFIG
        if not path.exists():
            return None
        try:
            return cls._parsed(json_object(read_text(path)), folder)
        except RequestError as error:
            raise error.within(path) from error

    @classmethod
    def of_decoder(cls, file: Path, root: Path | None = None) -> Self | None:
        """Return the config that names a file as its decoder. It is beside it, or above it in `root`."""
        folders = [folder for folder in file.parents if folder.is_relative_to(root or file.parent)]
        configs = filter(None, map(cls.in_folder, folders))
        return next((config for config in configs if file in config.decoder_files), None)

    @classmethod
    def _parsed(cls, document: dict[str, Any], folder: Path) -> Self:
        model = document.get("model")
        if not isinstance(model, dict):
            raise RequestError("It has no table `model`.", MEND_IT)
        if isinstance(model.get("context_length"), str):
            raise RequestError("Its context_length is text, and not a whole number.", MEND_IT)
        context_length = _count("context_length", model.get("context_length"), least=1)
        for search in _tables_with("max_length", document.get("search")):
            if _count("max_length", search["max_length"]) > context_length:
                raise RequestError("Its max_length is past its context_length, which genai refuses.", MEND_IT)

        starts = {_count(option, options[option]) for options, option in _joined_table_options(model)}
        if len(starts) > 1:
            raise RequestError("Its providers disagree on where the long table starts.", MEND_IT)
        files = _files_in(model, folder)
        if not files:
            raise RequestError("It has no `filename`.", MEND_IT)
        decoder_files = _files_in(model.get("decoder"), folder)
        long_table_start = max(starts, default=0) or None
        return cls(folder / GENAI_CONFIG, document, context_length, files, decoder_files, long_table_start)

    def updated(self, context_length: int, long_table_start: int | None) -> dict[str, Any]:
        """Return the document for a decoder whose tables have changed."""
        document = copy.deepcopy(self.document)
        document["model"]["context_length"] = context_length
        for search in _tables_with("max_length", document.get("search")):
            # A shorter limit is the user's own, and saves memory.
            is_whole_context = search["max_length"] == self.context_length
            limit = context_length if is_whole_context else min(int(search["max_length"]), context_length)
            search["max_length"] = limit
        for options, option in _joined_table_options(document["model"]):
            options[option] = str(long_table_start or 0)
        return document


def _joined_table_options(model: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the options of each provider that is told of joined tables, and the key that tells it."""
    for provider, option in JOINED_TABLE_OPTIONS.items():
        # Any other provider ignores the option, and so reads the first rows at every length.
        for entry in _tables_in(model.get("decoder")):
            named = [options for name, options in entry.items() if name.lower() == provider]
            yield from ((options, option) for options in _tables_with(option, named))


def _tables_with(key: str, value: object) -> Iterator[dict[str, Any]]:
    return (table for table in _tables_in(value) if key in table)


def _tables_in(value: object) -> Iterator[dict[str, Any]]:
    """Yield each table within a JSON value."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _tables_in(item)


def _files_in(table: object, folder: Path) -> tuple[Path, ...]:
    names = [Path(str(entry["filename"])) for entry in _tables_with("filename", table) if entry["filename"]]
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise RequestError(f"The file {brief(str(name))} lies outside its folder.", MEND_IT)
    return tuple(folder / name for name in names)


def _count(key: str, value: object, least: int = 0) -> int:
    """Return a number of tokens. A provider's options hold theirs as text."""
    text = str(value)
    is_short_number = text.isdecimal() and len(text) <= len(str(MAX_POSITIONS))
    if not is_short_number or not least <= int(text) <= MAX_POSITIONS:
        raise RequestError(
            f"{key} = {brief(value)} is not a whole number from {least} to {MAX_POSITIONS:,}.", MEND_IT
        )
    return int(text)
