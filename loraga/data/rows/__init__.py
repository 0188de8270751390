"""The rows of a data file or a Hub data set, read only as far as they are asked for."""
