"""Whether a model can train, and whether its gradients are right."""
