"""Put a model's preprocessing and post-processing into its ONNX graph. It imports `onnx`, so import it lazily."""
