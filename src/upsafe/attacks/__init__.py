"""Attacks rewrite harmful prompts, and keep what they ask for. Their settings can be imported without torch."""
