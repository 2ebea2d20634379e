"""The Triton routing kernel and its build."""
