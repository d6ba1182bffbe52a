"""`dalideg doctor`."""
