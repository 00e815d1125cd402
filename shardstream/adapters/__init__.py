"""The framework-specific parts behind `shardstream.torch`, `.hf` and `.keras`."""
