"""The `outputs` evidence: a whole file's outputs against the eager model's, or against another file's."""
