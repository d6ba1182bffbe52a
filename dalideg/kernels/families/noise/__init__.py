"""Gaussian noise, and salt and pepper."""
