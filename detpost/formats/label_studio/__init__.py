"""Label Studio's own JSON: a list of tasks, with shapes in percent of the image."""
