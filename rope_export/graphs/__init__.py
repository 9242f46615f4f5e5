"""From a RoPE and a target to a torch module, and from that to ONNX."""
