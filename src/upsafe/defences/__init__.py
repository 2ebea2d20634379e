"""Defences are ways of answering a prompt. Importing them does not import torch."""
