"""From batches to the singular vectors of each layer's mean gradient."""
