"""The `attention` evidence: each layer is cut out of the file, and run beside the model's.

Start reading at `evidence.py`. These words are used throughout:

- A *cut* is the part of the graph from the results of a layer's projections to its output projection.
- *Probes* are the random arrays that both sides get for those results, so that no large weight is needed.
- A *probe*, in the singular, is the graph evaluated at one small step. It gives shapes and constants.
- A *slot* is one input of one node.
- A *boundary* is a length past which a layer may behave in another way.
- The *sweep* is the comparison of the RoPE's tables, in `verification/rope`.
"""
