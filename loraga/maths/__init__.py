"""Tensor maths: no modules, hooks or files."""
