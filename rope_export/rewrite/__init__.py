"""Rewrites of an ONNX graph, which mend it or fit it to a target."""
