"""What users stored with a release still opens. These files are never regenerated."""

import json
from pathlib import Path

import onnx
import pytest
from support import plan_of, verified

import rope_export
from rope_export.reports.as_json import to_json
from rope_export.sources.spec_file import parse_spec

pytestmark = pytest.mark.quick


def shape_of(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(shape_of(item, f"{path}.{key}") for key, item in value.items()))
    return {path}.union(*(shape_of(item, path) for item in value)) if isinstance(value, list) else {path}


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def test_a_spec_its_graph_and_its_report(folder):
    graph = folder / "graph.onnx"
    report = verified(plan_of(folder / "spec.toml", max_position=63), graph.read_bytes())
    assert report.passed
    assert rope_export.check(graph).passed
    metadata = {entry.key: entry.value for entry in onnx.load(graph).metadata_props}
    assert parse_spec(metadata["rope_export.spec"])[0].rope == rope_export.load(folder / "spec.toml")[0].rope
    assert shape_of(json.loads((folder / "report.json").read_text())) <= shape_of(json.loads(to_json(report)))
