"""Files that hold detections."""
