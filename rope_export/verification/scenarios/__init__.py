"""The prompts, cached steps and images that each kind of evidence tries."""
