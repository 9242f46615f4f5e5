"""The `attention` evidence: each layer is cut out of the file, and run beside the model's."""
