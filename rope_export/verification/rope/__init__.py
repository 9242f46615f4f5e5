"""The `rope` evidence: each rotation in a file against the model's, with no weights."""
