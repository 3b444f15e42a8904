"""TensorRT: the engine's graph, the builder, the plugin, and the backend that runs an engine."""
