"""`dalideg check`."""
