import numpy as np
import onnx
import pytest
import torch
from small_models import assert_gives_the_first_output, image_export, model_of, stock_export, text_export
from support import cli, codes_of, needs, operators, run

from rope_export import RequestError, check, fix
from rope_export.runtimes.providers import PROVIDERS


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("dynamo", [True, False])
def test_dinov3_loses_its_tile_and_if(dynamo, tmp_path):
    model = model_of("dinov3", tmp_path)
    file = image_export(model, tmp_path / "m.onnx", dynamo=dynamo)
    original = file.read_bytes()
    image = torch.randn(3, 3, 36, 8)
    for target in ("portable", "fused"):
        fix(file, tmp_path / "out.onnx", target=target).raise_for_failure()
        kinds = operators(tmp_path / "out.onnx")
        assert not {"Tile", "If"} & set(kinds)
        assert kinds.count("RotaryEmbedding") == 4 * (target == "fused")
        [actual] = run(tmp_path / "out.onnx", pixel_values=image.numpy())
        np.testing.assert_allclose(actual, model(image)[0].detach(), atol=5e-5)
    assert file.read_bytes() == original


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"dynamo": False, "opset": 14}),
        ("llama", {}),
        ("llama", {"opset": 23}),
        ("yarn", {"position_axes": 1}),
        ("neox", {}),
        ("cohere", {}),
        ("modernbert", {"dynamo": False}),
        ("gptj", {"dynamo": False}),
        ("qwen2-vl", {"position_axes": 3}),
    ],
    ids=str,
)
def test_every_rotation_becomes_one_fused_node(name, options, tmp_path):
    model = model_of(name, tmp_path)
    file = text_export(model, tmp_path / "m.onnx", **options)
    out = tmp_path / "out.onnx"
    fix(file, out, target="fused").raise_for_failure()
    assert operators(out).count("RotaryEmbedding") == 4
    assert "Neg" not in operators(out)
    torch.manual_seed(0)
    inputs = {
        "input_ids": torch.randint(0, 100, (3, 21)),
        "attention_mask": torch.ones(3, 21, dtype=torch.int64),
    }
    if axes := options.get("position_axes"):
        inputs["position_ids"] = torch.randint(0, 99, (axes, 3, 21)).squeeze(0)
    [actual] = run(out, **{key: value.numpy() for key, value in inputs.items()})
    np.testing.assert_allclose(actual, model(**inputs)[0].detach(), atol=1e-4)
    again = fix(out, tmp_path / "again.onnx", target="fused")
    assert (again.changed, (tmp_path / "again.onnx").read_bytes()) == ([], out.read_bytes())


@needs("qnn")
def test_on_the_emulator_position_8000_is_as_good_as_position_0(tmp_path):
    model = model_of("llama", tmp_path)
    inputs = {
        "input_ids": torch.arange(16)[None],
        "attention_mask": torch.full((1, 1, 16, 16), -1e4).triu(1),
        "position_ids": torch.arange(16)[None],
    }
    file = stock_export(model, tmp_path / "m.onnx", inputs, {}, opset=23)
    out = tmp_path / "out.onnx"
    assert codes_of(check(file, target="qnn")) >= {"fp16-angles"}
    fix(file, out, target="qnn", provider="qnn").raise_for_failure()
    assert not {"Sin", "Cos"} & set(operators(out))

    def errors(path):
        with PROVIDERS["qnn"].open(path) as session:
            for start in (0, 8000):
                moved = inputs | {"position_ids": inputs["position_ids"] + start}
                [actual] = session.run({name: value.numpy() for name, value in moved.items()}).values()
                yield np.abs(actual - model(**moved)[0].detach().numpy()).max()

    (near, far) = errors(file)
    (fixed_near, fixed_far) = errors(out)
    print(near, far, fixed_near, fixed_far)
    assert far > 20 * near
    assert max(fixed_near, fixed_far) < 2 * near


@pytest.mark.slow
def test_fixed_sizes_turn_a_grids_tables_into_constants(tmp_path):
    file = image_export(model_of("dinov3", tmp_path), tmp_path / "m.onnx")
    out = tmp_path / "out.onnx"
    with pytest.raises(RequestError, match="Add --grid"):
        fix(file, out, target="rknn")
    fix(file, out, target="rknn", grid="5x3", against=model_of("dinov3", tmp_path)).raise_for_failure()
    assert not {"Sin", "Cos", "Neg", "Range", "Shape"} & set(operators(out))
    assert_gives_the_first_output(out, model_of("dinov3", tmp_path))


def test_names_weights_metadata_and_external_data_are_kept(tmp_path):
    model = onnx.load(text_export(model_of("llama", tmp_path), tmp_path / "m.onnx", dynamo=False))
    model.doc_string = "mine"
    model.metadata_props.add(key="owner", value="us")
    weights = {tensor.name: tensor.raw_data for tensor in model.graph.initializer}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "m.data").returncode == 2
    assert cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "m.onnx").returncode == 2
    (tmp_path / "out").mkdir()
    result = cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "out/m.onnx", "--target", "fused")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "--against finds" in " ".join(result.stdout.split())
    assert len(list((tmp_path / "out").iterdir())) == 2
    fixed = onnx.load(tmp_path / "out/m.onnx")
    assert {tensor.name: tensor.raw_data for tensor in fixed.graph.initializer}.items() >= weights.items()
    assert (fixed.doc_string, fixed.metadata_props) == ("mine", model.metadata_props)
    assert (fixed.graph.input, fixed.graph.output) == (model.graph.input, model.graph.output)
    products = [
        [node.name for node in each.graph.node if node.name.endswith("_proj/MatMul")]
        for each in (model, fixed)
    ]
    assert products[0] == products[1] != []


def test_a_wrong_rebuild_is_not_written_even_where_the_outputs_hide_it(tmp_path, monkeypatch):
    from rope_export.rewrite.rotations import rebuilding

    model = model_of("llama", tmp_path)
    for layer in model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    file = text_export(model, tmp_path / "m.onnx", dynamo=False)
    real = rebuilding._own_tables
    monkeypatch.setattr(rebuilding, "_own_tables", lambda *arguments: real(*arguments)[::-1])
    assert codes_of(fix(file, tmp_path / "out.onnx", target="fused")) == {"mismatch"}
    assert not (tmp_path / "out.onnx").exists()
