"""Times rope-export's graphs beside the stock export: upstream's own code through torch.onnx.export."""
