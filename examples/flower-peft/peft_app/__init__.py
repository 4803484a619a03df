"""Federated LoRA fine-tuning in Flower, guarded by Safe-FedLLM."""
