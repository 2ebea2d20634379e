"""A study: its config, conditions, paths and the settings that key its results. Imports no torch."""
