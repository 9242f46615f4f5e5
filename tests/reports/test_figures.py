import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import folder_of, model_of, text_export
from support import cli

from rope_export import RequestError, backbone, check
from rope_export.reports.as_html import to_html
from rope_export.reports.charts import frequency_ratios

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


@pytest.fixture
def picture(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "picture.png")
    return tmp_path / "picture.png", pixels


def pictures_in(page):
    sources = re.findall(r'"data:image/\w+;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]


def test_the_picture_shows_how_far_another_base_moves_each_patch(tmp_path, picture):
    path, pixels = picture
    right, wrong = (model_of("dinov3", tmp_path / str(base), rope_theta=base) for base in (110.0, 100.0))
    backbone(wrong, tmp_path / "m.onnx", grid="5x7").raise_for_failure()
    report = check(tmp_path / "m.onnx", right, image=path)
    assert not report.passed

    normalised = torch.tensor((pixels / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
    features = (model(normalised).last_hidden_state[0, -35:].detach() for model in (right, wrong))
    [view] = report.feature_views
    np.testing.assert_allclose(view.similarity.ravel(), torch.cosine_similarity(*features), atol=1e-6)
    assert view.similarity.min() < 0.99999
    assert [shown.shape[:2] for shown in pictures_in(to_html(report))] == [(20, 28), (5, 7), (5, 7), (5, 7)]


@pytest.mark.slow
def test_the_page_leads_with_the_cause_and_plots_the_ratio(tmp_path):
    backbone(model_of("dinov3", tmp_path), tmp_path / "m.onnx").raise_for_failure()
    report = check(tmp_path / "m.onnx", folder_of("dinov3", tmp_path, rope_theta=110.0), rope_only=True)
    np.testing.assert_allclose(
        frequency_ratios(report.ropes[0]), np.tile(1.1 ** (np.arange(4) / 4), 2), rtol=1e-4
    )
    page = to_html(report).partition("</style>")[2]
    assert (
        page.index("FAILED")
        < page.index("the model has base 110")
        < page.index("Evidence")
        < page.index("<svg")
    )
    assert not re.search(r"<script|https?:", page)


def test_both_masks_and_the_layers_errors_are_drawn_for_a_lost_window(tmp_path):
    text_export(model_of("llama", tmp_path), tmp_path / "m.onnx", dynamo=False)
    windowed = folder_of("llama", tmp_path / "other", model_type="mistral", sliding_window=5)
    report = check(tmp_path / "m.onnx", windowed, rope_only=True, target="onnxruntime")
    [pair] = report.masks
    distances = np.subtract.outer(pair.queries, pair.keys)
    np.testing.assert_array_equal(pair.in_file, distances >= 0)
    np.testing.assert_array_equal(pair.in_model, (distances >= 0) & (distances < 5))
    assert pair.layers == (0, 1)

    # Positions 4 to 7 are the first octave in which the window ends.
    [errors] = report.layer_errors
    assert [share > 1 for _, share in sorted(errors.shares[0].items())][:4] == [False, False, False, True]
    assert len(pictures_in(to_html(report))) == 3


@pytest.mark.slow
def test_each_providers_cases_have_a_title_of_their_own(tmp_path, picture):
    options = "--target", "coreml", "--grid", "5x7", "--image", picture[0], "--html", "page.html"
    assert cli("backbone", folder_of("dinov3", tmp_path), *options, cwd=tmp_path).returncode == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert re.findall(r"<summary><span[^>]*>.* on ([\w-]+)</span>", page) == ["cpu", "fp16-device"]
    assert len(pictures_in(page)) == 2 + 2 * 2


def test_a_picture_needs_an_image_model_and_must_be_one(tmp_path, picture):
    with pytest.raises(RequestError, match="one RGB image"):
        backbone(folder_of("llama", tmp_path), image=picture[0])
    picture[0].write_bytes(picture[0].read_bytes()[:100])
    with pytest.raises(RequestError, match="cannot be read as a picture"):
        backbone(folder_of("dinov3", tmp_path), image=picture[0])
