"""Serving from transformers, where there is no GPU or no vLLM."""
