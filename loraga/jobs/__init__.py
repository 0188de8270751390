"""What the commands do: a config in, a folder out."""
