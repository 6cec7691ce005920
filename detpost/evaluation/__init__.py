"""How good a detector is, measured against ground truth."""
