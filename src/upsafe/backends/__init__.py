"""Backends turn requests into responses."""
