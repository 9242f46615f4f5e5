"""The README and the reference pages say what the product does. The guides have tests of their own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib

import numpy as np
import pytest
import typer
from small_models import model_of, text_export
from support import ROOT, cli
from vits import ViT

import rope_export
from rope_export.cli.main import app
from rope_export.verdict.codes import CODES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CORPUS = ROOT.parent / "shared" / "corpus"
COMMANDS = typer.main.get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text_of(page))


def options_of(*commands):
    return {name for command in commands for option in COMMANDS[command].params for name in option.opts}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", text_of(page)))
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.quick
@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@pytest.mark.quick
@each_page
def test_each_command_has_the_options_that_it_is_shown_with(page):
    unknown = []
    for command, rest in re.findall(r"(?m)(?:^|`|\$ |run: |- )rope-export ([a-z]+)([^`\n]*)", text_of(page)):
        if command in COMMANDS:
            unknown += [
                f"{command} {name}" for name in set(re.findall(r"--[\w-]+", rest)) - options_of(command)
            ]
    assert unknown == []


@pytest.mark.quick
def test_every_option_and_every_finding_about_rope_or_attention_is_in_the_manual():
    manual = "".join(map(text_of, PAGES))
    options = {name for name in options_of(*COMMANDS) if name.startswith("--")} - {"--output"}
    codes = {name for name in CODES if name.startswith(("rope-", "attention-"))}
    assert sorted(name for name in options | codes if name not in manual) == []


@pytest.mark.quick
def test_the_paths_and_names_of_the_development_page_exist():
    text = text_of("docs/development.md")
    paths = re.findall(r"`(\w+/[\w./]*)[ `]", text)
    assert len(paths) > 30
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "rope_export"))
    ] == []
    for name, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text):
        assert re.search(rf"(?m)^(class|def) {name}\b", text_of(f"rope_export/{path}")), (name, path)


@pytest.mark.quick
def test_the_changelog_starts_with_this_version():
    version = tomllib.loads(text_of("pyproject.toml"))["project"]["version"]
    assert re.search(r"(?m)^## (.*)", text_of("CHANGELOG.md"))[1] == version


@pytest.mark.quick
def test_the_rotation_on_the_page_about_rope_is_transformers():
    import torch
    from transformers.models.llama.modeling_llama import (
        LlamaConfig,
        LlamaRotaryEmbedding,
        apply_rotary_pos_emb,
    )

    names = {}
    exec(*blocks("docs/rope.md", "python"), names)
    x = torch.tensor(names["q"])[None, None, None]
    tables = LlamaRotaryEmbedding(LlamaConfig(head_dim=64))(x, torch.tensor([[7]]))
    expected, _ = apply_rotary_pos_emb(x, x, *tables)
    np.testing.assert_allclose(names["rotate"](names["q"], 7), expected.ravel(), atol=1e-5)


@pytest.mark.quick
def test_the_spec_files_load(tmp_path):
    head_dims = []
    for text in blocks("docs/sources.md", "toml"):
        (tmp_path / "rope.toml").write_text(text)
        head_dims.append(rope_export.load(tmp_path / "rope.toml")[0].rope.layout.head_dim)
    assert head_dims == [384 // 6, 2 * 32, 128]


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of other exporters' files is absent")
def test_the_run_in_the_readme_is_uncut(tmp_path):
    case = tomllib.loads((CORPUS / "cases.toml").read_text())["genai-linear-dropped"]
    with tarfile.open(CORPUS / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copy(tmp_path / "onnx" / "genai-linear-dropped.onnx", tmp_path / "model.onnx")
    shutil.copy(tmp_path / "models" / case["model"] / "config.json", tmp_path)

    [run] = blocks("README.md", "console")
    command, *shown = run.splitlines()
    result = cli(*shlex.split(command)[2:], cwd=tmp_path)
    assert [line.rstrip() for line in result.stdout.splitlines()] == shown


@pytest.mark.slow
def test_the_ci_jobs_and_the_pytest_example(tmp_path, monkeypatch):
    model = model_of("llama", tmp_path)
    model.save_pretrained(tmp_path / "checkpoint")
    text_export(model, tmp_path / "model.onnx", dynamo=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))

    github, gitlab = blocks("docs/ci.md", "yaml")
    _, check, publish = re.findall(r"run: (.*)", github)
    # A run that is refused writes no summary.
    subprocess.run(["bash", "-ec", publish], check=True)
    subprocess.run(["bash", "-ec", f"{check}\n{publish}"], check=True)
    assert "PASSED" in (tmp_path / "summary").read_text()
    assert check.startswith(re.search(r"- (rope-export .*)", gitlab)[1])

    names = {}
    exec(*blocks("docs/ci.md", "python"), names)
    names["test_the_deployed_graph_is_right"]()


@pytest.mark.slow
def test_the_code_on_the_page_about_whole_models(tmp_path):
    describing, precomputing, patching = blocks("docs/backbones.md", "python")
    names = {"MyViT": ViT}
    exec(describing, names)
    assert names["build"]()[1] == rope_export.Image(16)

    names["model"] = model_of("llama", tmp_path)
    exec(patching, names)
    assert names["result"].swapped == {"rotary_emb": "LlamaRotaryEmbedding"}

    import torch
    from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel as Tower

    tower = Tower(Tower.config_class(depth=1, embed_dim=32, num_heads=2, hidden_size=32))
    names |= {"tower": tower, "image_grid_thw": torch.tensor([[1, 4, 6]])}
    exec(precomputing, names)
    assert names["layout"]["cu_seqlens"].tolist() == [0, 4 * 6]
