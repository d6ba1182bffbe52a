"""`dalideg preview`."""
