"""Estimate the degradation levels of production images, and a model's accuracy on them."""
