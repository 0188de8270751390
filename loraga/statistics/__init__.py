"""From batches to the sums that a recipe asks for."""
