"""`dalideg demo`."""
