"""Model construction: built-in networks, external sources, checkpoints and metadata."""
