"""Training a step: Trainer, the loop, checkpoints, logs and ranks."""
