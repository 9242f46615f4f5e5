"""Which cases to try, what each should give, and how far off a right graph may be."""
