"""Rewrites of harmful prompts that keep their behaviour, a file each. Their settings import no torch."""
