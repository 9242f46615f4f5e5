"""`fix --target fused` beside onnxslim and onnxscript's ort_fusions, on the same stock exports.

    python scripts/bench_fix.py [--real]

With --real: the top-1 tokens and the memory of fixing HuggingFaceTB/SmolLM2-135M-Instruct instead.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxslim
import psutil
from onnxscript.rewriter.ort_fusions import optimize_for_ort

import rope_export
from rope_export.backbones.loading.resolve import load_backbone
from rope_export.benchmark.timing import median_seconds, runner
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.graphs.quiet import quiet_exporter
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.roles import infer_signature
from rope_export.runtimes.ort import CpuSession

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from small_models import image_export, model_of, text_export

FILES = (
    ("Llama", "llama", {}),
    ("Llama, TorchScript", "llama", {"dynamo": False}),
    ("YaRN", "yarn", {}),
    ("GPT-NeoX", "neox", {}),
    ("Cohere", "cohere", {}),
    ("Qwen2-VL text", "qwen2-vl", {"position_axes": 3}),
    ("DINOv3", "dinov3", {}),
    ("DINOv3, TorchScript", "dinov3", {"dynamo": False}),
)
SIZES = {False: (Size(1), Size(128)), True: (Size(4, (2, 2)), Size(196, (14, 14)))}


def rivals(file: Path) -> dict[str, bytes]:
    fixed = file.with_name("fixed.onnx")
    rope_export.fix(file, fixed, target="fused").raise_for_failure()
    fused, _ = optimize_for_ort(ir.load(file))
    return {
        "stock": file.read_bytes(),
        "fix": fixed.read_bytes(),
        "onnxslim": onnxslim.slim(onnx.load(file)).SerializeToString(),
        "ort_fusions": ir.to_proto(fused).SerializeToString(),
    }


def compare(folder: Path) -> None:
    print("| Stock export | fix | onnxslim | ort_fusions |\n|---|---|---|---|")
    for title, name, options in FILES:
        export = image_export if name == "dinov3" else text_export
        with quiet_exporter():
            file = export(model_of(name, folder), folder / "stock.onnx", **options)
            contents = rivals(file)
            feeder = Feeder(infer_signature(ir.load(file)))
        medians = [
            median_seconds({key: runner(each, feeder.feeds(Step(size))) for key, each in contents.items()}, 2)
            for size in SIZES[feeder.signature.two_dimensional]
        ]
        cells = []
        for key in list(contents)[1:]:
            operators = [node.op_type for node in onnx.load_from_string(contents[key]).graph.node]
            speeds = " / ".join(f"{each['stock'] / each[key]:.2f}x" for each in medians)
            cells.append(
                f"{operators.count('RotaryEmbedding')} fused, {'Tile, ' * ('Tile' in operators)}{speeds}"
            )
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def peak_memory(command: list[str | Path]) -> int:
    """Of the process and its children together."""
    process = psutil.Popen(command)
    peak = 0
    while process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def real(folder: Path) -> None:
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = folder / "stock.onnx"
    fixed = folder / "fixed.onnx"
    with quiet_exporter():
        text_export(
            load_backbone(name, file_outputs={"logits": None}).module, stock, position_axes=1, output="logits"
        )
    peak = peak_memory([sys.executable, "-m", "rope_export", "fix", stock, "-o", fixed, "--target", "fused"])
    ids = AutoTokenizer.from_pretrained(name)(
        Path(__file__).read_text("utf-8"), return_tensors="np"
    ).input_ids[:, :512]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(512)[None]}
    before, after = (CpuSession(path).run(feeds)["logits"].argmax(-1) for path in (stock, fixed))
    short = {key: array[:, :128].copy() for key, array in feeds.items()}
    seconds = median_seconds({path.stem: runner(path, short) for path in (stock, fixed)}, 10)
    print(f"The same top-1 token at {(before == after).sum()} of {before.size} positions.")
    print(f"Peak memory {peak / 1e6:.0f} MB, {peak / stock.stat().st_size:.2f} times the file.")
    print(f"Speed at 128 tokens: {seconds['stock'] / seconds['fixed']:.2f}x.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (real if "--real" in sys.argv else compare)(Path(scratch))
