"""What a file's inputs and outputs are for, and how to feed them."""
