"""Fetching, reading and splitting data."""
