"""Makes a model exportable, and traces it."""
