"""Training after the init: the whitened step, and the choice of rate."""
