"""Work over many pictures."""
