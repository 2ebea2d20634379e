"""The vLLM plugin: a bundle as a model, with a τ for each request. Only `plugin.py` can be imported without vLLM."""
