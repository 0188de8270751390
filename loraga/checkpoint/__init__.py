"""Adapters and models as files. Nothing here builds a model with weights."""
