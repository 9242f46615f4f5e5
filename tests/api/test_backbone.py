import json

import numpy as np
import onnx
import pytest
import torch
from small_models import assert_gives_the_first_output, folder_of, model_of, vit
from support import ROOT, cli, codes_of, needs, operators, run

import rope_export
from rope_export import RequestError

SMALL = [
    "dinov3",
    "llama",
    "dynamic",
    "yarn",
    "longrope",
    "gemma3",
    "qwen2-vl",
    "pixtral",
    "modernbert",
    "moe",
]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", SMALL)
def test_small_models(name, tmp_path):
    report = rope_export.backbone(folder_of(name, tmp_path), tmp_path / "m.onnx", random_weights=True)
    report.raise_for_failure()
    assert {case.status for case in report.cases} == {"passed"}
    assert not {"Tile", "If"} & set(operators(tmp_path / "m.onnx"))
    assert any("seeded random" in note for note in report.notes)
    assert any("swapped" in line for line in report.changed)
    if name == "dynamic":
        assert {"47 tokens", "48 tokens", "49 tokens"} <= {case.size for case in report.cases}
    assert str(ROOT).encode() not in (tmp_path / "m.onnx").read_bytes()
    assert_gives_the_first_output(tmp_path / "m.onnx", model_of(name, tmp_path))


@pytest.mark.slow
def test_a_video_tower_that_is_fed_images_passes_on_its_outputs(tmp_path):
    tower = folder_of("pixtral", tmp_path, model_type="minimax_m3_vl_vision")
    report = rope_export.backbone(tower)
    report.raise_for_failure()
    assert "rope" in {gap.what for gap in report.not_checked}


@pytest.mark.slow
def test_a_file_with_a_vit_around_dinov3s_own_class(tmp_path):
    (tmp_path / "net.py").write_text(
        f"import sys\nsys.path.append({str(ROOT / 'tests')!r})\nfrom small_models import vit\n"
        "def build():\n    print('noise')\n    return vit(normalize_coords='max')"
    )
    result = cli("backbone", "net.py:build", "-o", "m.onnx", "--json", "-", cwd=tmp_path)
    assert json.loads(result.stdout)["passed"], result.stderr
    image = torch.randn(3, 3, 36, 8)
    [actual] = run(tmp_path / "m.onnx", pixel_values=image.numpy())
    np.testing.assert_allclose(actual, vit(normalize_coords="max")[0](image).detach(), atol=2e-5)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target": "fused", "dtype": "fp16"}),
        ("dinov3", {"dtype": "bf16"}),
        ("dinov3", {"target": "rvc2", "grid": "3x4"}),
    ],
)
def test_targets_and_dtypes(name, options, tmp_path):
    rope_export.backbone(
        folder_of(name, tmp_path), tmp_path / "m.onnx", random_weights=True, **options
    ).raise_for_failure()
    assert operators(tmp_path / "m.onnx").count("RotaryEmbedding") == 4 * ("fused" in options.values())
    tolerance = {"fp16": 0.05, "bf16": 0.3}.get(options.get("dtype"), 2e-4)
    assert_gives_the_first_output(tmp_path / "m.onnx", model_of(name, tmp_path), tolerance)


@needs("qnn")
def test_dinov3_on_the_npu_emulator(tmp_path):
    rope_export.backbone(
        folder_of("dinov3", tmp_path), target="qnn", provider="qnn", grid="4x5"
    ).raise_for_failure()


def test_a_saved_model_with_external_data(tmp_path, monkeypatch):
    model = model_of("llama", tmp_path, logits=True)
    model.save_pretrained(tmp_path / "saved")
    monkeypatch.setattr("rope_export.onnx_files.writing.MAX_EMBEDDED_BYTES", 0)
    (out := tmp_path / "out").mkdir()
    report = rope_export.backbone(tmp_path / "saved", out / "m.onnx")
    assert sorted(map(str, out.iterdir())) == sorted(report.written)
    assert len(report.written) == 2
    assert not any("random" in note for note in report.notes)
    ids = torch.arange(20)[None]
    [actual] = run(out / "m.onnx", input_ids=ids.numpy(), attention_mask=np.ones((1, 20), np.int64))
    np.testing.assert_allclose(actual, model.model(ids).last_hidden_state.detach(), atol=2e-5)


def test_a_blind_comparison_does_not_pass(tmp_path):
    model, inputs = vit()
    torch.nn.init.normal_(model.qkv.weight, std=1e-5)
    torch.nn.init.zeros_(model.qkv.bias)
    assert codes_of(rope_export.backbone((model, inputs), tmp_path / "m.onnx")) == {"blind"}
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.slow
def test_a_size_that_does_not_fit_is_shown_as_not_run(tmp_path):
    report = rope_export.backbone(folder_of("dynamic", tmp_path, max_position_embeddings=60000))
    skipped = {case.size: case.reason for case in report.cases if case.status == "not_run"}
    assert "memory" in skipped["60001 tokens"]
    assert report.passed
    assert [(each.evidence, each.max_position) for each in report.coverage[1:2]] == [("rope", 239999)]


def test_refusals(tmp_path):
    with pytest.raises(RequestError, match="--max-position 47"):
        rope_export.backbone(folder_of("dynamic", tmp_path), target="qnn", length=64)
    model_of("llama", tmp_path).save_pretrained(tmp_path / "llama")
    with pytest.raises(RequestError, match="checkpoint lacks"):
        rope_export.backbone(folder_of("llama", tmp_path, num_hidden_layers=3))


def test_remote_code_never_runs(tmp_path):
    folder = folder_of("llama", tmp_path, model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(RequestError, match="remote code"):
        rope_export.backbone(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_custom_inputs(tmp_path):
    model = model_of("llama", tmp_path)
    inputs = rope_export.Custom(lambda size: {"inputs_embeds": torch.randn(size.batch, size.tokens, 64)})
    rope_export.backbone((model, inputs), tmp_path / "m.onnx").raise_for_failure()
    [value] = onnx.load(tmp_path / "m.onnx").graph.output
    assert [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] == [
        "batch_size",
        "sequence_length",
        64,
    ]
    embeddings = torch.randn(3, 21, 64)
    [actual] = run(tmp_path / "m.onnx", inputs_embeds=embeddings.numpy())
    np.testing.assert_allclose(actual, model(inputs_embeds=embeddings)[0].detach(), atol=2e-4)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("limit", "code"), [(900, "mismatch"), (60000, "untested-range")])
def test_a_python_branch_that_the_trace_left_out(limit, code, monkeypatch):
    model, inputs = vit()
    monkeypatch.setattr(
        "rope_export.backbones.reference.footprint.Footprint.fits_in_memory",
        lambda _, step: step.total < 2000,
    )
    model.embed.register_forward_hook(lambda _, __, y: y * 2 if y.shape[2] * y.shape[3] > limit else y)
    assert codes_of(rope_export.backbone((model, inputs))) == {code}
