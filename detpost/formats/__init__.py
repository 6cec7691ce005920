"""Other tools' files of detections and ground truth."""
