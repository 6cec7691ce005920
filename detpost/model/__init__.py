"""What a model is, and how to feed and read it."""
