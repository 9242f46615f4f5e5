"""Mends ways of writing RoPE that are right in PyTorch and do not export.

Such a way of writing is called a spelling: `int(size)`, a complex tensor, or a table that is cached by size.
To mend it is to put an exportable equivalent in its place, for the length of a trace only.
"""
