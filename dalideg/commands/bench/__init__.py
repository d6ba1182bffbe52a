"""`dalideg bench`: measure augmentation throughput against other libraries."""
