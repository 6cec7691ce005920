"""Types and arithmetic that every layer shares."""
