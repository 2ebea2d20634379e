"""Judges of refusal and harm. Their settings can be imported without torch."""
