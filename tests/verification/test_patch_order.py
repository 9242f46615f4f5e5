import pytest
import torch
from small_models import image_export, model_of
from support import finding_of

from rope_export import check


@pytest.mark.parametrize("dynamo", [True, False])
def test_patches_that_are_flattened_by_columns_fail_from_the_config_alone(tmp_path, dynamo):
    model = model_of("dinov3", tmp_path)
    image_export(model, tmp_path / "right.onnx", dynamo=dynamo)
    report = check(tmp_path / "right.onnx", tmp_path / "dinov3", rope_only=True, target="onnxruntime")
    assert report.passed and not any("order" in note for note in report.notes)

    model.embeddings.patch_embeddings.register_forward_hook(lambda _, __, grid: torch.transpose(grid, 2, 3))
    image_export(model, tmp_path / "wrong.onnx", dynamo=dynamo)
    report = check(tmp_path / "wrong.onnx", tmp_path / "dinov3", rope_only=True, target="onnxruntime")
    assert "attention gets patch 20 in the place of 1" in finding_of(report, "rope-positions").message
