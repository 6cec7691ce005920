"""Post-processing in CUDA."""
