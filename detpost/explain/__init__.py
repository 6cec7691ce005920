"""Proving the cause of a diff by running the model again."""
