"""`dalideg restore`."""
