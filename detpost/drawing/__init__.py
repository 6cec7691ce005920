"""Drawing boxes, shapes and captions."""
