"""The `loraga` command."""
