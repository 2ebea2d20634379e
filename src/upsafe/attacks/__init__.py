"""Attacks rewrite a harmful prompt without changing what it asks for. Importing them does not import torch."""
