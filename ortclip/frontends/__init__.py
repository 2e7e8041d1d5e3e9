"""What comes in: plain exports, and graphs that compute their own gradients."""
