"""Routes into code that builds the PEFT model or owns the data."""
