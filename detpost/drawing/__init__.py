"""Drawing boxes and captions."""
