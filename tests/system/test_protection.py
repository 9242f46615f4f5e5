"""An output replaces only an earlier one of its kind, and never a file that the run reads."""

import json
import os

import numpy as np
import onnx
import pytest
import torch
from net_reference import Net
from nets import net_file
from onnxruntime.quantization import quantize_dynamic
from small_models import folder_of, model_of
from support import ROOT, cli, run
from vits import ViT

import rope_export
from rope_export import RequestError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def checkpoint(tmp_path):
    model_of("llama", tmp_path, logits=True).save_pretrained(tmp_path / "ckpt", max_shard_size="100KB")
    return tmp_path / "ckpt"


@pytest.mark.parametrize("source", ["", "config.json"])
def test_no_file_of_a_checkpoint_is_replaced(source, checkpoint):
    os.link(checkpoint / "config.json", checkpoint.parent / "hard link")
    (checkpoint.parent / "link").symlink_to(checkpoint / "model.safetensors.index.json")
    before = contents(checkpoint)
    for output in (*before, checkpoint.parent / "hard link", checkpoint.parent / "link"):
        with pytest.raises(RequestError, match=r"also an input|holds a model's weights"):
            rope_export.backbone(checkpoint / source, output, force=True)
    assert contents(checkpoint) == before


@pytest.mark.slow
def test_a_report_does_not_replace_the_index_and_an_empty_file_is_replaced(checkpoint):
    index = checkpoint / "model.safetensors.index.json"
    report = checkpoint / "report.json"
    assert cli("backbone", checkpoint / "config.json", "--json", index, "--force").returncode == 2
    for path in (report, checkpoint / "model.onnx"):
        path.touch()
    assert (
        cli(
            "backbone", checkpoint, "-o", checkpoint / "model.onnx", "--json", report, "--length", 8
        ).returncode
        == 0
    )
    assert json.loads(report.read_text())["written"] == [str(checkpoint / "model.onnx")]


@pytest.mark.parametrize(
    ("option", "output"), [("-o", "scale.txt"), ("--json", "helper.py"), ("-o", "saved.pt")]
)
def test_nothing_that_a_users_function_reads_is_replaced(option, output, tmp_path):
    (tmp_path / "helper.py").write_text(
        f"import sys\nsys.path.append({str(ROOT / 'tests')!r})\nfrom vits import *"
    )
    (tmp_path / "net.py").write_text(
        "import torch, helper\ndef build():\n    torch.load('saved.pt')\n"
        "    return helper.ViT(scale=float(open('scale.txt').read())), helper.IMAGE"
    )
    (tmp_path / "scale.txt").write_text("1")
    torch.save({}, tmp_path / "saved.pt")
    before = contents(tmp_path)
    assert cli("backbone", "net.py:build", option, output, "--force", cwd=tmp_path).returncode == 2
    assert contents(tmp_path) == before


def test_nor_is_what_the_inputs_function_reads(tmp_path):
    (tmp_path / "scale.txt").write_text("1")

    def pixels(size):
        scale = float((tmp_path / "scale.txt").read_text())
        return {"pixel_values": scale * torch.ones(size.batch, 3, 4 * size.grid[0], 4 * size.grid[1])}

    with pytest.raises(RequestError, match="also an input"):
        rope_export.backbone(
            (ViT(), rope_export.Custom(pixels, grid=True)), tmp_path / "scale.txt", force=True
        )


TABLES = {"max_position": 9, "graph": "tables"}


def test_export_leaves_a_whole_model_and_its_weights_alone(tmp_path):
    source = net_file(Net(layers=1), tmp_path / "theirs.onnx")
    out = tmp_path / "ours.onnx"
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights")
    assert len(rope_export.fix(source, out).written) == 2
    before = contents(tmp_path)
    for model in (source, out):
        with pytest.raises(RequestError, match="is not a file as `rope-export export` wrote"):
            rope_export.export("llama-2", model, **TABLES)
    with pytest.raises(RequestError, match="is not a file as `rope-export fix` wrote"):
        rope_export.fix(out, source)
    assert contents(tmp_path) == before
    assert rope_export.fix(source, out)
    assert rope_export.export("llama-2", out, force=True, **TABLES)


def test_a_command_can_run_twice_unless_its_output_was_made_read_only(tmp_path):
    out = tmp_path / "rope.onnx"
    assert all(rope_export.export("llama-2", out, **TABLES) for _ in range(2))
    out.chmod(0o444)
    with pytest.raises(RequestError, match="read-only"):
        rope_export.export("llama-2", out, **TABLES)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("option", ["--json", "--junit", "--markdown", "--html"])
def test_a_report_replaces_only_a_report_of_its_kind(option, tmp_path):
    file = net_file(Net(layers=1), tmp_path / "m.onnx")
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text('{"version": "1.0"}')
    assert "--force" in cli("check", file, option, tokenizer).stderr
    assert tokenizer.read_text() == '{"version": "1.0"}'
    assert cli("check", file, option, tokenizer, "--force").returncode == 0
    assert cli("check", file, option, tokenizer).returncode == 0


def test_show_replaces_only_a_spec_file_that_it_wrote(tmp_path):
    (mine := tmp_path / "mine.toml").write_text('kind = "tarflow"  # mine\ndim = 32\n')
    assert cli("show", "llama-2", "-o", mine).returncode == 2
    assert [
        cli("show", name, "-o", tmp_path / "spec.toml").returncode for name in ("llama-3.1", "tarflow")
    ] == [0, 0]
    mine.write_text((tmp_path / "spec.toml").read_text().replace("10000", "777"))
    assert rope_export.load(mine)[0].spec["theta"] == 777
    assert cli("show", "llama-2", "-o", mine).returncode == 2


def test_a_file_that_another_tool_made_from_an_output_is_no_earlier_output(tmp_path):
    source = net_file(Net(layers=1), tmp_path / "m.onnx")
    out = tmp_path / "out.onnx"
    rope_export.fix(source, out).raise_for_failure()
    quantize_dynamic(out, quantized := tmp_path / "int8.onnx")
    assert onnx.load(quantized).graph.metadata_props == onnx.load(out).graph.metadata_props
    with pytest.raises(RequestError, match="--force"):
        rope_export.fix(source, quantized)


def test_a_model_is_on_the_disk_before_it_is_renamed(tmp_path, monkeypatch):
    source = net_file(Net(layers=1), tmp_path / "m.onnx")
    synced = set()
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights")
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    written = rope_export.fix(source, tmp_path / "out.onnx").written
    assert synced == {os.stat(path).st_ino for path in written}


def test_a_hugging_face_cache_with_shared_blobs(tmp_path):
    repository = tmp_path / "hub" / "models--owner--name"
    snapshot = repository / "snapshots" / "abc" / "onnx"
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    file = net_file(Net(layers=1), snapshot / "m.onnx")
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="m.onnx_data")
    net_file(Net(layers=1), snapshot / "other.onnx")
    for index, each in enumerate(sorted(snapshot.iterdir())):
        (shared := tmp_path / "hub" / "blobs" / f"0{index}" / "hash").parent.mkdir(parents=True)
        (blob := repository / "blobs" / str(index)).symlink_to(each.rename(shared))
        each.symlink_to(os.path.relpath(blob, snapshot))
    before = contents(tmp_path)
    for output in (snapshot / "other.onnx", snapshot / "new.onnx", blob, shared):
        with pytest.raises(RequestError, match="Hugging Face cache"):
            rope_export.fix(file, output, force=True)
    assert contents(tmp_path) == before
    assert rope_export.check(file)
    assert rope_export.fix(file, tmp_path / "out.onnx")


def test_a_config_under_another_name_gets_the_weights_beside_it(tmp_path):
    model = model_of("llama", tmp_path)
    config = tmp_path / "ckpt" / "config_long.json"
    model.embed_tokens.weight.data *= -2
    model.save_pretrained(config.parent)
    config.write_text((config.parent / "config.json").read_text().replace("512", "1024"))
    rope_export.backbone(config, tmp_path / "m.onnx", length=4).raise_for_failure()
    ids = torch.tensor([[1, 2, 3, 4]])
    hidden = run(tmp_path / "m.onnx", input_ids=ids.numpy(), attention_mask=np.ones((1, 4), np.int64))[0]
    np.testing.assert_allclose(hidden, model(ids).last_hidden_state.detach(), atol=1e-4)
    assert "outputs" in rope_export.check(tmp_path / "m.onnx", against=config).checked
    config.with_name("model.safetensors").rename(config.with_name("consolidated.safetensors"))
    with pytest.raises(RequestError, match="weights"):
        rope_export.check(tmp_path / "m.onnx", against=config)


def test_random_weights_are_written_only_on_request_and_the_file_says_so(tmp_path):
    folder = folder_of("llama", tmp_path, num_hidden_layers=1)
    out = tmp_path / "m.onnx"
    with pytest.raises(RequestError, match="--random-weights"):
        rope_export.backbone(folder, out, length=4)
    rope_export.backbone(folder, out, length=4, random_weights=True).raise_for_failure()
    assert {each.key: each.value for each in onnx.load(out).metadata_props}["rope_export.weights"] == "random"
