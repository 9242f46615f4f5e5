import copy
import pickle

import pytest
import spelled
import torch
from other_packages import SMALL, TIMM, import_timm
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
    expected = model.rope(H=5, W=2)
    keys = list(model.state_dict())
    assert patch(model).swapped == {"rope": "SpecRope"}
    torch.testing.assert_close(model.rope(H=5, W=2), expected)
    assert list(model.state_dict()) == keys


def test_a_module_that_only_looks_the_part_is_not_replaced(tmp_path):
    model, _ = vit(AreaRope)
    expected = model.rope(H=5, W=2)
    patch(model)
    assert type(model.rope) is AreaRope
    torch.testing.assert_close(model.rope(H=5, W=2), expected)
    model = model_of("llama", tmp_path)
    model.rotary_emb.inv_freq *= 1.01
    assert "not those that its config describes" in patch(model).left["rotary_emb"]


def test_half_does_not_round_the_frequencies(tmp_path):
    model = model_of("dynamic", tmp_path)
    x = torch.zeros(1)
    positions = torch.tensor([[5000]])
    expected = model.rotary_emb(x, positions)
    patch(model)
    torch.testing.assert_close(model.half().rotary_emb(x, positions), expected, atol=1e-3, rtol=0)


def stock_program(model, example, axes):
    shapes = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
    return torch.export.export(model, (example,), dynamic_shapes=shapes, strict=False).module()


@pytest.mark.parametrize("rotate", [spelled.float_size, spelled.complex_numbers, spelled.grown])
def test_a_function_is_found_and_a_users_own_export_then_holds(rotate):
    model, inputs = spelled.encoder(rotate)
    result = patch(model, inputs=inputs)
    assert result.swapped
    assert not result.left
    ids = torch.randint(0, 9, (2, 23))
    model(ids[:, :9])
    actual = stock_program(model, ids[:, :5].clone(), [1])(ids)
    torch.testing.assert_close(actual, spelled.encoder(rotate)[0](ids))


@pytest.mark.parametrize("name", ["dinov3", "mixed"])
def test_timm(name):
    original = import_timm().create_model(TIMM[name], dynamic_img_size=True, **SMALL).eval()
    result = patch(model := copy.deepcopy(original))
    assert list(result.swapped) == ["rope.get_embed"]
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(original.state_dict())
    image = torch.randn(2, 3, 48, 112)
    assert torch.equal(model(image), original(image))
    actual = stock_program(model, torch.randn(2, 3, 64, 96), [2, 3])(image)
    torch.testing.assert_close(actual, original(image))
    model.train()(image).sum().backward()
    assert all(weight.grad.any() for weight in model.rope.parameters())


def test_the_report_says_why_a_model_was_left():
    model, inputs = spelled.encoder(spelled.by_the_data)
    assert "pass them as `inputs`" in patch(model).left["model"]
    assert "does not export" in str(patch(model, inputs=inputs).left)
    model.rotate = spelled.special_at_one_size
    assert "does not run at 101 tokens" in str(patch(model, inputs=inputs).left)
    model.rotate = lambda _, x: x
    assert patch(model, inputs=inputs).left == {"model": "nothing in the model rotates by cos and sin"}
