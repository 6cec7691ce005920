"""Post-processing in NumPy."""
