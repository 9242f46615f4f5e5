"""A whole DINOv3-S at 224 px on LiteRT, ncnn and WebGPU: `backbone` beside torch's own export.

Each runtime must have been installed with `rope-export install`.
"""

import json
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from bench_whole import CONFIG

import rope_export
from rope_export.backbones.loading.resolve import load_backbone
from rope_export.benchmark.timing import median_seconds
from rope_export.runtimes.providers import PROVIDERS

TARGETS = "litert", "ncnn", "webgpu"
SIDE = 224


class Tokens(torch.nn.Module):
    """Returns the same one tensor as the file from `backbone`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values).last_hidden_state


def speed_against_stock(target, ours, stock, feeds):
    with ExitStack() as sessions:
        runs = {}
        for file in ours, stock:
            session = sessions.enter_context(PROVIDERS[target].open(file))
            runs[file.name] = partial(session.run, feeds)
        medians = median_seconds(runs, 10, 3)
    seconds = medians[stock.name]
    return f"{seconds / medians[ours.name]:.2f}x the stock export, which takes {seconds * 1e3:.0f} ms"


def main():
    warnings.simplefilter("ignore")
    pixels = np.random.default_rng(0).standard_normal((1, 3, SIDE, SIDE), np.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        model = load_backbone(folder).module
        files = {target: folder / f"{target}.onnx" for target in TARGETS}
        for target, file in files.items():
            report = rope_export.backbone(model, file, target=target, image_size=f"{SIDE}x{SIDE}")
            report.raise_for_failure()

        stock = folder / "stock.onnx"
        model.set_attn_implementation("sdpa")
        torch.onnx.export(
            Tokens(model).eval(), (torch.tensor(pixels),), stock, external_data=False, verbose=False
        )
        for target, file in files.items():
            print(f"{target}: {speed_against_stock(target, file, stock, {'pixel_values': pixels})}")


if __name__ == "__main__":
    main()
