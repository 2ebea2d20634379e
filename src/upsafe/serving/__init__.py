"""Serving a bundle: which τ a request may have, and what else a client may do."""
