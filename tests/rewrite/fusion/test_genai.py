"""`--target genai`, run as onnxruntime-genai runs it: each past and its present are one buffer."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from decoders import HEAD_DIM, KV_HEADS, decoder_export, grouped_query_export
from small_models import folder_of, model_of, text_export
from support import codes_of, declared_shapes, operators

from rope_export import RequestError, backbone, check, fix

SLOTS = 96
MISTRAL = {"model_type": "mistral", "sliding_window": 7}


class Generator:
    def __init__(self, file, batch=1):
        self.session = onnxruntime.InferenceSession(file)
        self.names = [each.name for each in self.session.get_inputs()]
        # Whatever the buffer holds past a row's tokens must not matter.
        filled = np.full((batch, KV_HEADS, SLOTS, HEAD_DIM), 9, np.float32)
        pasts = [name for name in self.names if name.startswith("past")]
        self.buffers = {name: onnxruntime.OrtValue.ortvalue_from_numpy(filled.copy()) for name in pasts}
        self.mask = np.zeros((batch, 0), np.int64)

    def step(self, ids, mask=None):
        self.mask = np.hstack([self.mask, np.ones_like(ids) if mask is None else mask])
        positions = (self.mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}
        binding = self.session.io_binding()
        binding.bind_output("logits")
        for name in feeds.keys() & self.names:
            binding.bind_cpu_input(name, np.ascontiguousarray(feeds[name]))
        for name, buffer in self.buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
        self.session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()


def assert_decodes(file, model):
    ids = np.random.default_rng(0).integers(100, size=(1, 47))
    generator = Generator(file)
    cache = None
    for part in np.split(ids, [36, 37, 38, 43, 44, 45, 46], axis=1):
        expected = model(torch.from_numpy(part), cache=cache, use_cache=True)
        cache = expected.cache
        np.testing.assert_allclose(generator.step(part), expected.logits.detach(), atol=2e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genai")
    model = model_of("llama", folder, logits=True)
    file = decoder_export(model, folder / "m.onnx")
    fix(file, folder / "out.onnx", target="genai", max_position=511).raise_for_failure()
    return model, folder / "out.onnx"


def test_the_rotation_is_inside_and_the_cache_is_shared(llama):
    model, file = llama
    kinds = operators(file)
    assert (kinds.count("GroupQueryAttention"), kinds.count("MatMul")) == (2, 2 * 5 + 1)
    assert not {"RotaryEmbedding", "Transpose", "Softmax", "Sin", "Range"} & set(kinds)
    assert "position_ids" not in declared_shapes(file)
    assert_decodes(file, model)
    assert fix(file, file.with_stem("again"), target="genai").changed == []


def test_prompts_that_are_padded_on_the_right_go_on_rightly(llama):
    model, file = llama
    ids = np.random.default_rng(1).integers(100, size=(2, 9))
    generator = Generator(file, batch=2)
    generator.step(ids[:, :7], np.arange(7) < np.array([[4], [7]]))
    generator.step(ids[:, 7:8])
    logits = generator.step(ids[:, 8:])
    for row, tokens in enumerate((np.delete(ids[0], [4, 5, 6]), ids[1])):
        np.testing.assert_allclose(
            logits[row, 0], model(torch.tensor(tokens[None])).logits[0, -1].detach(), atol=2e-4
        )


@pytest.mark.parametrize(
    "masks", [[[0, 1, 1]], [[1, 0, 1]], [[0, 0]], [[1, 1], [0]], [[1, 1], [1, 0]]], ids=str
)
def test_any_other_padding_is_an_error(llama, masks):
    generator = Generator(llama[1])
    *earlier, last = (np.array([mask]) for mask in masks)
    for mask in earlier:
        generator.step(mask + 3, mask)
    with pytest.raises(RuntimeError, match="only_on_the_right"):
        generator.step(last + 3, last)


def test_a_file_is_held_to_its_claim_to_refuse_left_padding(llama, tmp_path):
    model = onnx.load(grouped_query_export(llama[0], tmp_path / "m.onnx"))
    assert check(tmp_path / "m.onnx", target="genai").passed
    onnx.helper.set_model_props(model, {"rope_export.padding": "right"})
    onnx.save(model, tmp_path / "m.onnx")
    assert codes_of(check(tmp_path / "m.onnx", target="genai")) == {"unguarded"}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("name", "changes", "positions", "rotations"),
    [
        ("llama", MISTRAL, "ids", 0),
        ("longrope", {}, "ids", 4),
        ("llama", {}, "past", 0),
        ("longrope", {}, "past", 4),
    ],
    ids=["window", "longrope", "positions from the past", "longrope from the past"],
)
def test_windows_thresholds_and_counted_positions(name, changes, positions, rotations, tmp_path):
    model = model_of(name, tmp_path, logits=True, **changes)
    file = decoder_export(model, tmp_path / "m.onnx", positions=positions)
    report = fix(file, tmp_path / "out.onnx", target="genai", max_position=511)
    report.raise_for_failure()
    assert operators(tmp_path / "out.onnx").count("RotaryEmbedding") == rotations
    assert any("change with the length" in line for line in report.left_alone) == bool(rotations)
    assert_decodes(tmp_path / "out.onnx", model)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("fault", ["holes are filled", "no window in a prompt", "chunks are not offset"])
def test_a_mask_that_the_operator_cannot_make_stays(fault, tmp_path):
    model = model_of("llama", tmp_path, logits=True, **MISTRAL | {"sliding_window": 200})
    report = fix(
        decoder_export(model, tmp_path / "m.onnx", fault=fault), tmp_path / "out.onnx", target="genai"
    )
    report.raise_for_failure()
    assert "GroupQueryAttention" not in operators(tmp_path / "out.onnx")
    assert any("past_present_share_buffer" in note for note in report.notes)


@pytest.mark.slow
def test_backbone_needs_no_cache_option(tmp_path):
    report = backbone(folder_of("gemma3", tmp_path), tmp_path / "m.onnx", target="genai", random_weights=True)
    assert report.checked == ["rules", "runs", "rope", "attention", "outputs"]
    assert not {"RotaryEmbedding", "Transpose"} & set(operators(tmp_path / "m.onnx"))
    assert_decodes(tmp_path / "m.onnx", model_of("gemma3", tmp_path, logits=True))


def test_what_is_no_decoder_is_refused(tmp_path):
    file = text_export(model_of("modernbert", tmp_path), tmp_path / "m.onnx", dynamo=False)
    with pytest.raises(RequestError, match="for a decoder"):
        fix(file, tmp_path / "out.onnx", target="genai")
    with pytest.raises(RequestError, match="genai"):
        backbone(folder_of("dinov3", tmp_path), target="genai")
    with pytest.raises(RequestError, match="no fixed sizes"):
        backbone(folder_of("llama", tmp_path), target="genai", length=1, past=7)
