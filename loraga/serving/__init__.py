"""From a checkpoint to what a server loads: `export` and `merge`."""
