"""The transport for GPU arrays."""
