"""What `init_inference` does to a model."""
