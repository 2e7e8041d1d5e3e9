"""Reading models and steps: diff, inspect and check."""
