"""ONNX files that something else wrote: reading, feeding, running in part, and writing. No torch."""
