"""Pixels that are not 8-bit RGB: how they are stored, and how they become a network's input."""
