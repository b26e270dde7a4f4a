"""Built ops on disk. docs/cache.md describes the layout."""
