"""`detpost count`: boxes, individuals, crossings or events, by class and by place and time."""
