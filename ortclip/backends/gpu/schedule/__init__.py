"""The loop IR that only the GPU has, and how a step's values are scheduled into its loops."""
