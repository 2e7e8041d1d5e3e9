"""Whether this machine can train."""
