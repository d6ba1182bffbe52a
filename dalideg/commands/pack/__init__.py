"""`dalideg pack`."""
