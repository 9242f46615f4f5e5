"""The values that every layer shares: a RoPE and its float64 maths, sizes, ranges, targets and errors."""
