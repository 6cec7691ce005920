"""Working out how to read a model."""
