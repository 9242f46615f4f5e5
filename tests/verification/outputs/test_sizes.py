"""The sizes that are tried, and what becomes of one that cannot be."""

import json

import numpy as np
import pytest
import torch
from small_models import assert_gives_the_first_output, model_of, text_export
from support import cli, codes_of, finding_of, run
from vits import IMAGE, ViT, vit_export

from rope_export import Custom, backbone, check, fix, verify

FAULTS = {
    "16x40": lambda rows, columns, pixels: (rows, columns.clamp(max=32)),
    "40x16": lambda rows, columns, pixels: (rows.clamp(max=32), columns),
    "pixels more": lambda rows, columns, pixels: (rows, columns * pixels.shape[3] / (4 * columns.shape[0])),
}


@pytest.mark.parametrize("size", FAULTS)
def test_a_fault_that_one_kind_of_grid_shows(size, tmp_path):
    report = check(vit_export(ViT(positions=FAULTS[size]), tmp_path / "m.onnx"), against=(ViT(), IMAGE))
    failed = [case.size for case in report.cases if case.status == "failed"]
    assert [size in each for each in failed if "256" not in each] == [True]
    assert check(tmp_path / "m.onnx", against=(ViT(positions=FAULTS[size]), IMAGE))


class Shifted(torch.nn.Module):
    def __init__(self, model, change):
        super().__init__()
        self.model = model
        self.change = change
        self.config = model.config

    def forward(self, position_ids, **inputs):
        return self.model(position_ids=self.change(position_ids), **inputs)


def test_near_and_far_positions_meet_in_one_sequence_inside_the_context(tmp_path):
    model = model_of("llama", tmp_path, max_position_embeddings=3000)
    for change, passes in ((lambda p: p.clamp(max=2999), True), (lambda p: p % 2048, False)):
        file = text_export(Shifted(model, change), tmp_path / "m.onnx", position_axes=1, dynamo=False)
        report = check(file, against=model)
        assert report.passed == passes
    failed = [case.size for case in report.cases if case.status == "failed"]
    assert {"near and far" in each for each in failed if not each.startswith("RoPE")} == {True}
    assert check(file, against=model, max_position=2047)


def clip(size):
    return {"clip": torch.randn(size.batch, 3, 2, 4 * size.grid[0], 4 * size.grid[1])}


def video_model(**settings):
    model = ViT(**settings)
    model.embed = torch.nn.Conv3d(3, 32, (1, 4, 4), (1, 4, 4))
    return model.eval(), Custom(clip, grid=True)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("grid", [None, "3x7"])
@pytest.mark.parametrize("build", [video_model, lambda: (ViT(resized=True), IMAGE)], ids=["video", "resized"])
def test_the_users_own_inputs_serve_every_step(build, grid, tmp_path):
    assert backbone(build(), tmp_path / "m.onnx", grid=grid, target="fused").findings == []
    report = check(tmp_path / "m.onnx", against=build())
    report.raise_for_failure()
    assert len(report.ropes[0].outputs) == 4
    assert not grid or [case.size for case in report.cases] == [grid]
    model, inputs = build()
    name, frames = ("pixel_values", ()) if inputs is IMAGE else ("clip", (2,))
    pixels = torch.randn(1, 3, *frames, 12, 28)
    [actual] = run(tmp_path / "m.onnx", **{name: pixels.numpy()})
    np.testing.assert_allclose(actual, model(pixels).detach(), atol=2e-4)


def test_a_fixed_file_is_fed_its_own_sizes(tmp_path):
    example = torch.zeros(3, 3, 2, 20, 12)
    file = vit_export(
        video_model(scale=1.01)[0], tmp_path / "m.onnx", example=example, dynamic=(), name="clip"
    )
    assert [(c.size, c.status) for c in check(file, against=video_model()).cases] == [
        ("5x3, batch 3", "failed")
    ]
    file = vit_export(ViT(), tmp_path / "m.onnx", example=torch.zeros(1, 3, 22, 13), dynamic=())
    assert [(c.size, c.status) for c in check(file, against=(ViT(), IMAGE)).cases] == [
        ("5x3 and 2x1 pixels more", "passed")
    ]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    "settings", [{"pooled": True}, {"tables": "stored"}], ids=["even sides", "a table ends"]
)
def test_a_size_at_which_the_model_does_not_run_is_its_limit(settings, tmp_path):
    model = ViT(**settings), IMAGE
    backbone(model, tmp_path / "m.onnx").raise_for_failure()
    fix(tmp_path / "m.onnx", tmp_path / "out.onnx", against=model, target="fused").raise_for_failure()
    for name in ("m.onnx", "out.onnx"):
        assert_gives_the_first_output(tmp_path / name, model[0], pixels=(24, 40))
    report = check(tmp_path / "m.onnx", against=model, grid=["4x4", "45x45"])
    assert codes_of(report) == {"untested-range"}
    assert "45x45 was asked for" in finding_of(report, "untested-range").message


def test_the_models_limit_is_found_even_where_the_size_would_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rope_export.backbones.reference.footprint.Footprint.fits_in_memory",
        lambda _, step: step.total < 1000,
    )
    report = backbone((ViT(tables="stored"), IMAGE))
    report.raise_for_failure()
    assert any("eager model does not run" in case.reason for case in report.cases)


def test_what_was_asked_for_and_did_not_run_fails(tmp_path):
    model = model_of("llama", tmp_path, max_position_embeddings=2**20)
    file = text_export(model, tmp_path / "m.onnx", dynamo=False)
    assert check(file, against=model, length=[8, 700])
    assert codes_of(check(file, against=model, length=[8, 500_000])) == {"untested-range"}


def test_the_last_line_and_the_report_say_what_was_checked(tmp_path):
    file = vit_export(ViT(), tmp_path / "m.onnx")
    result = cli("check", file, "--json", tmp_path / "r.json")
    assert (
        result.stdout.splitlines()[-1]
        == "PASSED. Not checked: rope, attention, outputs. Checked: rules, runs."
    )
    words = " ".join(result.stdout.split())
    assert "runs checked the highest grid has 14 rows" in words
    assert "outputs not checked no --against" in words
    document = json.loads((tmp_path / "r.json").read_text())
    assert document["checked"] == ["rules", "runs"]
    assert document["signatures"][0]["inputs"] == {"pixel_values": "pixels [batch, 3, height, width]"}
    assert "outputs" in check(file, against=(ViT(), IMAGE)).checked
    report = verify("llama-2", dtype="fp32", max_position=999)
    assert report.checked == ["rules", "runs", "rope", "outputs"]
    assert report.coverage[-1].max_position == 999
