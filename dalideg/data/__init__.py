"""Data sources, format readers, splits and decoding."""
