"""What changes when the data or the weights are spread over several processes."""
