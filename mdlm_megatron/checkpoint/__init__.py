"""Checkpoints that load in any layout."""
