"""The `upsafe` command."""
