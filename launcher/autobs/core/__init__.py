"""Records and pure functions: the search, the arithmetic, and what the trials say about a script."""
