"""Rewrites that make a whole model fast: attention, norms and activations become a runtime's own nodes.

`attention.py` turns loose nodes into the standard Attention, and `kernels.py` and `group_query.py` turn that
into onnxruntime's operators. These words are used throughout:

- A *probe* is the graph evaluated at one small step, without its weights. It gives shapes and constants.
- *Packed* is `[batch, tokens, heads * head_dim]`, as a projection gives q, k or v.
"""
