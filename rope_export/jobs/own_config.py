"""The config.json beside a file: a folder is compared with it, and the user of a lone file is told of it."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rope_export.folders.model_folder import CONFIG, ONNX_FOLDER, ModelFolder
from rope_export.request.options import CheckOptions, FixOptions
from rope_export.sources.hub import located
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import CONFIG_FOUND, Unknown

Options = TypeVar("Options", CheckOptions, FixOptions)
NO_CONFIG = "The folder has no config.json for this file, so nothing says what its RoPE should be."
NAME_THE_MODEL = "Name the model that it was made from with --against: its id, folder or config.json."


def open_folder(name: str, options: Options, fetches_all: bool = False) -> ModelFolder:
    """Open a folder or id. --revision and --subfolder are for it, unless there is an --against."""
    if options.against is None:
        name = located(name, options.revision, options.subfolder)
    return ModelFolder.open(name, fetches_all)


def with_own_config(
    options: Options, folder: ModelFolder | None, file: Path, fetches_weights: bool
) -> Options:
    """Return the options for a file. In a folder, its own config stands in for a missing --against."""
    if folder is None or options.against is not None:
        return options
    config = folder.config_for(file)
    if config and fetches_weights:
        folder.fetch_weights(config)
    return replace(options, against=config, revision=None, subfolder=None)


def without_config(file: Path, in_folder: bool) -> Observations:
    """Return what to report of a file that is compared with nothing. In a folder, it cannot pass."""
    if in_folder:
        missing = finding(codes.NOT_CHECKED, NO_CONFIG, remedy=NAME_THE_MODEL)
        return Observations(outcomes=[Unknown(CONFIG_FOUND, "the folder has none", missing)])
    folders = [file.parent, file.parent.parent] if file.parent.name == ONNX_FOLDER else [file.parent]
    configs = [folder / CONFIG for folder in folders if (folder / CONFIG).is_file()]
    notes = [f"{config} could be used: name its folder, or add --against {config}." for config in configs]
    return Observations(notes=notes[:1])
