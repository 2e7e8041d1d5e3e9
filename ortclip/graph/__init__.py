"""Reading, building and writing graphs. Nothing here knows about training."""
