"""What differs between two models, steps or checkpoints."""
