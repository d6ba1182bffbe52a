"""Image restoration: paired data, patch sampling, training, tiled inference and scoring."""
