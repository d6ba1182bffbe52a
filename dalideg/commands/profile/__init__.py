"""`dalideg profile`."""
