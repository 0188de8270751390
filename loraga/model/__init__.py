"""Reading a user's model: its LoRA layers, their weights, and what loraga must refuse."""
