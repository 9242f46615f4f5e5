import json
import re

import numpy as np
import onnx
import pytest
from formulas import assert_rotates, ladder, turned
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from support import ROOT, VECTORS, cli, graph_of, operators, run, vector_cases

import rope_export
from rope_export.sources.spec_file import parse_spec


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("spec", VECTORS, ids=lambda path: path.stem)
def test_graphs_match_the_shared_vectors(spec):
    apply = graph_of(spec)
    tables = graph_of(spec, kind="tables")
    for case in vector_cases(spec):
        outputs = run(apply, q=case["q"], k=case["k"], grid=case["grid"]) + run(tables, grid=case["grid"])
        for actual, name in zip(outputs, ("q_rot", "k_rot", "cos", "sin"), strict=True):
            np.testing.assert_allclose(actual, case[name], atol=2e-5)


def test_default_tables_are_within_1e6_of_float64_from_a_small_file(tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text('kind = "transformers"\nhead_dim = 128\n[rope_parameters]\nrope_theta = 5e5')
    content = graph_of(spec, kind="tables")
    positions = np.arange(131072)[None]
    angles = np.tile(positions[..., None] * 5e5 ** (-np.arange(64) / 64), 2)
    cos, sin = run(content, position_ids=positions)
    assert max(np.abs(cos - np.cos(angles)).max(), np.abs(sin - np.sin(angles)).max()) < 1e-6
    assert len(content) < 1e6
    assert not {"Sin", "Cos"} & set(operators(content))
    for outside in (131072, -1):
        with pytest.raises(Exception, match="out of data bounds"):
            run(content, position_ids=np.array([[outside]]))


@pytest.mark.parametrize("mode", ["fill", "clip", "wrap"])
@pytest.mark.parametrize("source", ["llama-2", "phi-3-longrope"])
def test_a_position_out_of_range_is_nan_where_gather_checks_no_bounds(source, mode):
    class Gather(OpRun):
        def _run(self, data, index, axis):
            rows = np.take(data, index, axis, mode="wrap" if mode == "wrap" else "clip")
            return (rows * (index < len(data))[..., None] if mode == "fill" else rows,)

    positions = np.array([[0, 131071, 131072, 131072 + 512, 2**40, -1, -512, -131072, -(2**40)]])
    evaluator = ReferenceEvaluator(graph_of(source, kind="tables"), new_ops=[Gather])
    with np.errstate(invalid="ignore"):
        for table in evaluator.run(None, {"position_ids": positions}):
            assert np.isfinite(table[0, :2]).all()
            assert np.isnan(table[0, 2:]).all()


def test_a_file_is_reproducible_anonymous_and_describes_itself(tmp_path):
    first = tmp_path / "first.onnx"
    second = tmp_path / "second.onnx"
    assert rope_export.export("phi-3-longrope", first, max_position=9999).passed
    assert cli("export", "phi-3-longrope", "-o", second, "--max-position", 9999).returncode == 0
    content = first.read_bytes()
    assert content == second.read_bytes()
    assert str(ROOT).encode() not in content
    assert not re.search(rb"\.py\b|site-packages", content)
    metadata = {entry.key: entry.value for entry in onnx.load(first).metadata_props}
    assert parse_spec(metadata["rope_export.spec"])[0].rope == rope_export.load("phi-3-longrope")[0].rope
    assert json.loads(metadata["rope_export.valid_range"]) == {"min_position": 0, "max_position": 9999}
    assert metadata["rope_export.target"] == "portable"


def test_a_fixed_grid_becomes_constants(tmp_path):
    assert rope_export.export("dinov3-vits16", tmp_path / "g.onnx", grid="14×14", dtype="float16").passed
    graph = onnx.load(tmp_path / "g.onnx").graph
    assert [value.name for value in graph.input] == ["q", "k"]
    assert [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim] == [1, 6, 201, 64]
    assert not {"Sin", "Cos", "Range"} & set(operators(tmp_path / "g.onnx"))
    assert_rotates(tmp_path / "g.onnx", "dinov3-vits16", "fp16", (14, 14))


def test_device_data_is_in_onnxs_layout(tmp_path):
    graph = tmp_path / "g.onnx"
    folder = tmp_path / "data"
    assert rope_export.export("llama-2", graph, target="rknn", length=8, heads=2, test_data=folder).passed
    data_sets = sorted(folder.iterdir())
    assert [path.name for path in data_sets] == [f"test_data_set_{n}" for n in range(len(data_sets))] != []
    for data_set in data_sets:
        inputs = [onnx.load_tensor(data_set / f"input_{n}.pb") for n in range(3)]
        actual = run(graph, **{tensor.name: numpy_helper.to_array(tensor) for tensor in inputs})
        expected = numpy_helper.to_array(onnx.load_tensor(data_set / "output_1.pb"))
        np.testing.assert_allclose(actual[1], expected, atol=2e-6)
        k, positions = map(numpy_helper.to_array, inputs[1:])
        phasors = np.exp(1j * positions[:, None, :, None] * ladder(1e4, 64))
        np.testing.assert_allclose(expected, turned(k, phasors), atol=2e-6)
    assert rope_export.export("llama-2", graph, target="rknn", length=8, heads=2, test_data=folder).passed
    assert sorted(folder.iterdir()) == data_sets
    onnx.save_tensor(numpy_helper.from_array(expected), data_sets[0] / "output_1.pb")
    with pytest.raises(rope_export.RequestError, match="already holds"):
        rope_export.export("llama-2", graph, test_data=folder)


def test_a_failed_export_leaves_the_older_file(tmp_path, monkeypatch):
    path = tmp_path / "g.onnx"
    path.write_bytes(b"older")
    wrong = graph_of("llama-3.1")
    monkeypatch.setattr("rope_export.graphs.build.build", lambda plan: wrong)
    assert not rope_export.export("llama-2", path, force=True).passed
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]
