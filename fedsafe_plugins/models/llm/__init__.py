"""Language models, their LoRA adapters and their example files."""
