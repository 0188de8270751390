"""Shortcuts that give T5's own loss and gradients with less arithmetic."""
