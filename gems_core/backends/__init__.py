"""Finding the plugins, choosing a backend, and reading its tuning tables."""
