"""Checking answers to tasks: maths, multiple choice and code."""
