"""Publishes a model's folder where there may be graphs already, such as the same model's in another dtype."""

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir

from rope_export.core.errors import RequestError
from rope_export.folders.companions import JS_CONFIG, JS_DATA_COUNTS, with_js_settings, write_json
from rope_export.folders.model_folder import CONFIG, ModelFolder
from rope_export.onnx_files.external_data import data_files, external_tensors
from rope_export.system.output_folder import OutputFolder

MOVE_IT = "Choose another path, or move that graph away with its data."


def publish_model(output: OutputFolder) -> list[str]:
    """Move the draft into place, and return the paths that were written. No graph is deleted.

    Raises:
        RequestError: A graph that stays would get another config or data, or a file may not be replaced.
    """
    if not output.destination.exists():
        return output.publish()
    destination = ModelFolder(str(output.destination), output.destination)
    graphs = (path for path in destination.files if path.suffix.lower() == ".onnx")
    staying = [path for path in graphs if not _is_written_anew(path, output)]
    if not staying:
        return output.publish()

    for graph in staying:
        for data in _data_of(graph):
            if _is_written_anew(data, output):
                raise RequestError(f"{data} would be replaced, and holds the weights of {graph}.", MOVE_IT)
    for new_path in output.draft.rglob(CONFIG):
        old_path = output.destination / new_path.relative_to(output.draft)
        if not old_path.is_file():
            continue
        old = _config_at(old_path)
        new = _config_at(new_path)
        dependents = [graph for graph in staying if destination.config_for(graph) == old_path]
        if dependents and _of_the_model(old) != _of_the_model(new):
            raise RequestError(
                f"{old_path} would change, and {dependents[0]} was made for it as it is.", MOVE_IT
            )
        if JS_CONFIG in old:
            write_json(new_path, _with_both_js_settings(old, new))
    return output.publish(adds=True)


def _is_written_anew(path: Path, output: OutputFolder) -> bool:
    return (
        path.is_relative_to(output.destination)
        and (output.draft / path.relative_to(output.destination)).exists()
    )


def _data_of(graph: Path) -> set[Path]:
    try:
        return data_files(external_tensors(ir.load(graph, "protobuf")))
    except Exception:  # A file that is no graph raises many kinds, and has no data to lose.
        return set()


def _of_the_model(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != JS_CONFIG}


def _config_at(path: Path) -> dict[str, Any]:
    # `read_text` would refuse it, since no input may lie in the output.
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return {}


def _with_both_js_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the new config, with what transformers.js must know of the old graphs too."""
    both = [config[JS_CONFIG] for config in (old, new) if isinstance(config.get(JS_CONFIG), dict)]
    merged: dict[str, Any] = {}
    for settings in both:
        earlier_counts = merged.get(JS_DATA_COUNTS)
        merged |= settings
        if isinstance(earlier_counts, dict) and isinstance(merged[JS_DATA_COUNTS], dict):
            merged[JS_DATA_COUNTS] = earlier_counts | merged[JS_DATA_COUNTS]
    return with_js_settings(new, **merged)
