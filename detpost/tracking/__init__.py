"""Join the boxes of a video into tracks."""
