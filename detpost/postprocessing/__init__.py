"""From a model's candidates to detections, on the CPU or on CUDA."""
