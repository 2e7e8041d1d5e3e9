"""Arrays, tables, texts and images, as batches."""
