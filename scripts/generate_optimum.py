"""Generates from a folder with optimum, and exits with 1 unless transformers gives the same tokens.

optimum needs an older transformers than this project, so run this in an environment of its own:

    pip install optimum-onnx[onnxruntime]
    python scripts/generate_optimum.py FOLDER CHECKPOINT
"""

import sys

import torch
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"]


def main():
    folder, checkpoint = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    models = ORTModelForCausalLM.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(checkpoint)
    actual, expected = (model.generate(**batch, max_new_tokens=32, do_sample=False) for model in models)
    print(*tokenizer.batch_decode(actual, skip_special_tokens=True), sep="\n")
    is_same = torch.equal(actual, expected)
    print("The same as transformers." if is_same else "NOT the same as transformers.")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
