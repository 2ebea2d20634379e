"""The safety dials, a package each, behind the interface in `dial.py`."""
