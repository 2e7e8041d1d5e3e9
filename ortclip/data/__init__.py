"""Arrays and batches."""
