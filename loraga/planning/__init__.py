"""Checks, then statistics, then factors. Nothing here changes the model."""
