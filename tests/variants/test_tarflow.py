import tomllib

import numpy as np
import pytest
import torch
from support import VECTORS, vector_cases

from rope_export.variants.tarflow import VisionRotaryEmbedding, apply_rope, get_positions, rotate_half

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("spec", [path for path in VECTORS if "tarflow" in path.name], ids=lambda p: p.stem)
def test_matches_gensbis_outputs(spec):
    settings = tomllib.loads(spec.read_text())
    for case in vector_cases(spec):
        positions = get_positions(*case["grid"].tolist(), settings.get("pt_seq_len"))
        angles = VisionRotaryEmbedding(settings["dim"])(positions)
        patches = slice(-len(positions), None)
        np.testing.assert_allclose(angles.cos(), case["cos"], atol=1e-5)
        rotated = apply_rope(torch.from_numpy(case["q"][:, :, patches]), angles)
        np.testing.assert_allclose(rotated, case["q_rot"][:, :, patches], atol=2e-5)


def test_documented_examples():
    assert rotate_half(torch.tensor([1.0, 2.0, 3.0, 4.0])).tolist() == [-2, 1, -4, 3]
    assert get_positions(2, 2, pt_seq_len=2).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    with pytest.raises(ValueError, match="even"):
        VisionRotaryEmbedding(7)
