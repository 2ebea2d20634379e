"""Finding the answer that a response gives to a task, and checking it."""
