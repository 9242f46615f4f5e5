"""Ways of writing RoPE that are right in PyTorch and do not export, mended for the length of a trace."""
