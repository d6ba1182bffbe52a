"""`dalideg export`."""
