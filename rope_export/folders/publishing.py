"""Publishes a model's folder where there may be graphs already, such as the same model's in another dtype."""

import json
from pathlib import Path
from typing import Any

from rope_export.core.errors import RequestError
from rope_export.folders.companions import JS_CONFIG, JS_DATA_COUNTS, with_js_settings, write_json
from rope_export.folders.model_folder import CONFIG, ONNX_FOLDER
from rope_export.system.output_folder import OutputFolder


def publish_model(output: OutputFolder) -> list[str]:
    """Move the draft into place, and return the paths that were written. No graph is deleted.

    Raises:
        RequestError: A graph that stays would get another config, or a file may not be replaced.
    """
    staying = _staying_graphs(output)
    if not staying:
        return output.publish()

    for new_path in output.draft.rglob(CONFIG):
        old_path = output.destination / new_path.relative_to(output.draft)
        if not old_path.is_file():
            continue
        old = _config_at(old_path)
        new = _config_at(new_path)
        if old | {JS_CONFIG: None} != new | {JS_CONFIG: None}:
            raise RequestError(
                f"{old_path} would change, and {staying[0]} was made for it as it is.",
                "Choose another path, or move that file away.",
            )
        if JS_CONFIG in old:
            write_json(new_path, _with_both_js_settings(old, new))
    return output.publish(adds=True)


def _staying_graphs(output: OutputFolder) -> list[Path]:
    """Return the destination's graphs that the draft has no successor for."""
    folder = output.destination
    written = (path for path in output.earlier_files() if path.suffix.lower() == ".onnx")
    graphs = {*written, *folder.glob("*.onnx"), *folder.glob(f"{ONNX_FOLDER}/*.onnx")}
    return sorted(path for path in graphs if not (output.draft / path.relative_to(folder)).exists())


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
