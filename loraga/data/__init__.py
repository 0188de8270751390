"""From the rows of a data file to tokens and labels."""
