"""Judges, a file each. Their settings import no torch."""
