"""load() and check() change nothing that a model in another thread can see."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from small_models import model_of, text_export
from transformers import AttentionInterface
from transformers.models.llama import modeling_llama

import rope_export

pytestmark = pytest.mark.quick


def shared_state():
    rotary = modeling_llama.LlamaRotaryEmbedding
    return dict(vars(modeling_llama)), dict(vars(rotary)), dict(vars(AttentionInterface))


def test_a_model_in_another_thread_is_not_disturbed(tmp_path):
    model = model_of("llama", tmp_path)
    ids = torch.arange(9)[None]
    model.save_pretrained(tmp_path / "ckpt")
    file = text_export(model, tmp_path / "m.onnx", dynamo=False)
    calls = [lambda: rope_export.load(tmp_path / "ckpt")] * 8
    calls += [lambda: rope_export.check(file, against=tmp_path / "ckpt", length=5)]
    before = shared_state()
    wanted = model(ids).last_hidden_state
    runs = 0
    torch.manual_seed(1)
    numbers = torch.Generator().manual_seed(1)
    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(call) for call in calls]
        while not all(future.done() for future in futures):
            assert torch.equal(model(ids).last_hidden_state, wanted)
            assert torch.rand(1) == torch.rand(1, generator=numbers)
            runs += 1
    assert all(future.result() for future in futures)
    assert runs > 10
    assert shared_state() == before
