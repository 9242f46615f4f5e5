"""Results as data, and that data as JSON and HTML."""
