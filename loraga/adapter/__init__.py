"""Putting planned factors on a model."""
