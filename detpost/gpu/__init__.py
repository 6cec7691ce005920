"""The one seam to CuPy."""
