"""The wiring of model, runtime and post-processor."""
