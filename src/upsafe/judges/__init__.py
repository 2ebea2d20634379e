"""Judges of refusal and harm. Importing their settings does not import torch."""
