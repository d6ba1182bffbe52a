"""`dalideg train`."""
