"""The safety benchmark for federated language models, behind `fedsafe llm-bench`."""
