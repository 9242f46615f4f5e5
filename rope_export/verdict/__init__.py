"""What a run must show, what each analysis found, and the one function that decides whether it passes."""
