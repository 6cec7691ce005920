"""Label Studio's own JSON: a list of tasks, with shapes in percent of the image."""

POINT_NAMES = "keypoint_names"  # in a task's data, which comes back with its annotations; regions have no order
