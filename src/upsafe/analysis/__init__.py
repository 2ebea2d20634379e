"""Turning a study's judged responses into its tables of results."""
