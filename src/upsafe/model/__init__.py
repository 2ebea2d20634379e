"""Base models, reference routing, the upcycled layer and bundles."""
