"""The upcycled layer in Triton, and its build."""
