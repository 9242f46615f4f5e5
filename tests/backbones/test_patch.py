import copy

import pytest
import torch
from small_models import AreaRope, model_of, vit

from rope_export import patch


@pytest.mark.parametrize("name", ["longrope", "gemma3", "cohere", "neox", "dinov3"])
def test_a_patched_model_behaves_loads_and_trains_as_before(name, tmp_path):
    original = model_of(name, tmp_path)
    model = copy.deepcopy(original)
    result = patch(model)
    assert (list(result.swapped), result.left) == (["rotary_emb"], {})
    x = torch.randn(2, 3, 12, 20) if name == "dinov3" else torch.randint(0, 100, (2, 60))
    torch.testing.assert_close(model(x)[0], original(x)[0], atol=1e-4, rtol=0)
    model.load_state_dict(original.state_dict())
    model.train()(x)[0][..., 0].sum().backward()
    assert any(
        weight.grad.any() for key, weight in model.named_parameters() if "q_proj" in key or "query" in key
    )
    assert patch(model).left == {"rotary_emb": "it is exportable already"}


def test_dinov3s_own_class_keeps_its_loaded_periods():
    model, _ = vit(normalize_coords="max")
    expected, keys = model.rope(H=5, W=2), list(model.state_dict())
    assert patch(model).swapped == {"rope": "SpecRope"}
    torch.testing.assert_close(model.rope(H=5, W=2), expected)
    assert list(model.state_dict()) == keys


def test_a_module_that_only_looks_the_part_is_left(tmp_path):
    model, _ = vit(AreaRope)
    assert "does not compute DINOv3's tables" in patch(model).left["rope"]
    model = model_of("llama", tmp_path)
    model.rotary_emb.inv_freq *= 1.01
    assert "not those that its config describes" in patch(model).left["rotary_emb"]


def test_half_does_not_round_the_frequencies(tmp_path):
    model = model_of("dynamic", tmp_path)
    x, positions = torch.zeros(1), torch.tensor([[5000]])
    expected = model.rotary_emb(x, positions)
    patch(model)
    torch.testing.assert_close(model.half().rotary_emb(x, positions), expected, atol=1e-3, rtol=0)
