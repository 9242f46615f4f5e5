"""A RoPE as a value, its float64 maths, and what every layer shares: sizes, targets, errors, results."""
