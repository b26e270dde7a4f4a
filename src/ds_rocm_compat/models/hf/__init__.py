"""What differs between releases of transformers, and whether a model runs that library's own code."""
