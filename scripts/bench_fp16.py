"""SmolLM2-135M-Instruct for the qnn target, in true fp16, against the eager model on an English text.

python scripts/bench_fp16.py [--emulator]

It prints how often the top-1 token is the eager model's. --emulator adds Qualcomm's emulator.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import rope_export
from rope_export.runtimes.providers import FP16_DEVICE, PROVIDERS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 256
PADDING = 16
TEXT = Path(__file__).parent.parent / "docs" / "reading.md"


def main() -> None:
    prose = " ".join(
        line for line in TEXT.read_text("utf-8").splitlines() if line[:1].isalpha() and "--" not in line
    )
    ids = np.array([transformers.AutoTokenizer.from_pretrained(MODEL)(prose).input_ids[: TOKENS - PADDING]])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(
        False
    )
    wanted = model(torch.from_numpy(ids)).logits.argmax(-1)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    feeds = {name: np.pad(array, ((0, 0), (PADDING, 0))).astype(np.int32) for name, array in feeds.items()}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        rope_export.backbone(MODEL, file, target="qnn", length=TOKENS, provider="cpu").raise_for_failure()
        for provider in (FP16_DEVICE, *([PROVIDERS["qnn"]] if "--emulator" in sys.argv else [])):
            with provider.open(file) as session:
                hidden = session.run(feeds)["last_hidden_state"][:, PADDING:]
            same = model.lm_head(torch.from_numpy(hidden)).argmax(-1) == wanted
            print(
                f"{provider.name}: the same top-1 token at {same.sum()} of {same.numel()} positions",
                flush=True,
            )


if __name__ == "__main__":
    main()
