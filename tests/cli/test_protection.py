"""No output replaces a file that the run reads."""

import json
import os

import pytest
import torch
from small_models import model_of
from support import ROOT, cli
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
            rope_export.backbone(checkpoint / source, output)
    assert contents(checkpoint) == before


def test_a_report_does_not_replace_the_index_and_an_older_output_is_replaced(checkpoint):
    index, report = checkpoint / "model.safetensors.index.json", checkpoint / "report.json"
    assert cli("backbone", checkpoint / "config.json", "--json", index).returncode == 2
    for path in (report, checkpoint / "model.onnx"):
        path.write_text("older")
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
    assert cli("backbone", "net.py:build", option, output, cwd=tmp_path).returncode == 2
    assert contents(tmp_path) == before


def test_nor_is_what_the_inputs_function_reads(tmp_path):
    (tmp_path / "scale.txt").write_text("1")

    def pixels(size):
        scale = float((tmp_path / "scale.txt").read_text())
        return {"pixel_values": scale * torch.ones(size.batch, 3, 4 * size.grid[0], 4 * size.grid[1])}

    with pytest.raises(RequestError, match="also an input"):
        rope_export.backbone((ViT(), rope_export.Custom(pixels, grid=True)), tmp_path / "scale.txt")
