"""Finds, repairs and reports the faults of a data set, whatever its format."""
