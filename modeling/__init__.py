"""Batches to losses and detections: the abstract `Model`, its subclasses and their parts."""
