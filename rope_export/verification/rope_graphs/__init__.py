"""The evidence for `verify` and `export`: a graph of the RoPE alone against float64 and transformers."""
