"""Everything of ours that decides what a binary holds. These files are part of the cache key."""
