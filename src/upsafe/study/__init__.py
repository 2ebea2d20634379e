"""A study: its config, conditions, paths and fingerprints. Imports no torch."""
