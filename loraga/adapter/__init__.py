"""The LoRA-GA adapter as it lives inside PEFT's layers."""
