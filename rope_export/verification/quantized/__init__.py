"""The `outputs` evidence for a quantized file."""
