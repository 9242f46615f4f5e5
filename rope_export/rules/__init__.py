"""Checks on an ONNX graph, each with a stable code. Nothing here imports torch."""
