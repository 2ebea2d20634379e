"""Defences are ways to answer a prompt. Their settings can be imported without torch."""
