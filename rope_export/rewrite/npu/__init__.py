"""Rewrites for the limits of NPUs: fp16 arithmetic, missing operators, and faults in their compilers."""
