"""A command's options, and the checked values that they become before any work is done."""
