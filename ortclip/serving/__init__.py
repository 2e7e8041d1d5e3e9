"""Runs a model as it is served, and turns its outputs into answers."""
