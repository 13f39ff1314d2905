"""Sets models side by side on the same images."""
