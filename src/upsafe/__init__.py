"""A safety dial for open language models. Every module is private: use the CLI or the workflow."""

__version__ = "0.1.0"
