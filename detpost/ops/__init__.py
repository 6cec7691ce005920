"""Array operations."""
