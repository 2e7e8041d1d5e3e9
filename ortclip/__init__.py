"""ortclip."""
