"""General utilities: errors, atomic writes, caching and threads."""
