"""What a step holds, and what it does on data."""
