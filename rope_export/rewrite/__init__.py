"""Rewrites of an ONNX graph, one to a file, and their proof."""
