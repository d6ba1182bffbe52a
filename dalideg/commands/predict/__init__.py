"""`dalideg predict`."""
