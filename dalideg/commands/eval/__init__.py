"""`dalideg eval`."""
