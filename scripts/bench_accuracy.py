"""The error of cos and sin against float64, at head size 128 and theta 500,000, as positions grow.

python scripts/bench_accuracy.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import rope_export
from rope_export.runtimes.providers import available_provider

TOKENS = 512
LAST_POSITIONS = (2047, 8191, 131071)
FREQUENCIES = 5e5 ** (-np.arange(64) / 64)
SPEC = 'kind = "transformers"\nhead_dim = 128\n[rope_parameters]\nrope_theta = 5e5\n'
USUAL = f"""<ir_version: 8, opset_import: ["": 18]>
usual (int32[1, {TOKENS}] position_ids) => (float[1, {TOKENS}, 64] cos, float[1, {TOKENS}, 64] sin)
<int64[1] last = {{2}}, float[64] frequencies = {{{", ".join(map(str, FREQUENCIES))}}}> {{
    p = Cast<to=1>(position_ids) column = Unsqueeze(p, last) angles = Mul(column, frequencies)
    cos = Cos(angles) sin = Sin(angles)
}}"""


def row(title: str, path: Path, provider: str, index_type: type) -> None:
    """Over every position up to each column's."""
    worst = 0.0
    cells = []
    with available_provider(provider).open(path) as session:
        for positions in np.arange(LAST_POSITIONS[-1] + 1).reshape(-1, 1, TOKENS):
            tables = session.run({"position_ids": positions.astype(index_type)})
            angles = positions[..., None] * FREQUENCIES
            errors = [tables["cos"][..., :64] - np.cos(angles), tables["sin"][..., :64] - np.sin(angles)]
            worst = np.maximum(worst, np.abs(errors).max())
            cells += [f"{worst:.1e}"] * (positions.max() in LAST_POSITIONS)
    print(f"| {title} | {' | '.join(cells)} | {path.stat().st_size / 1e3:.0f} kB |")


with tempfile.TemporaryDirectory() as scratch:
    spec, usual, portable, npu = (Path(scratch, name) for name in ("spec.toml", "u.onnx", "p.onnx", "n.onnx"))
    spec.write_text(SPEC)
    onnx.save(onnx.parser.parse_model(USUAL), usual)
    rope_export.export(spec, portable, graph="tables").raise_for_failure()
    rope_export.export(spec, npu, graph="tables", target="qnn", length=TOKENS).raise_for_failure()
    print(
        f"| Graph | {' | '.join(f'To {last:,}' for last in LAST_POSITIONS)} | File |\n|---|---|---|---|---|"
    )
    row("Usual formula, CPU", usual, "cpu", np.int32)
    row("`portable`, CPU", portable, "cpu", np.int64)
    row("Usual formula, QNN emulator", usual, "qnn", np.int32)
    row("`qnn`, QNN emulator", npu, "qnn", np.int32)
