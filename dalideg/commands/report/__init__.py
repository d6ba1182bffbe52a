"""`dalideg report`."""
