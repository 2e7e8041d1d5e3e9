"""Undoes what exporters do to parameters. `passes.py` has the order of the passes.

Each pass edits the model in place, at its own opset, and keeps its inputs, its outputs and what it computes.
"""
