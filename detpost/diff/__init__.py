"""What changed between two sets of detections, and why."""
