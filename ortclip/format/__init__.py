"""The step's two files: what their metadata records, and the marks that tell damage."""
