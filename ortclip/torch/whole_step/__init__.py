"""From a PyTorch module to one training step that needs no PyTorch, and the trained weights back."""
