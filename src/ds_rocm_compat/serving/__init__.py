"""What the inference-v2 engine (FastGen, MII) needs beyond its ops."""
