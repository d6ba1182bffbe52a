"""`dalideg harden`."""
