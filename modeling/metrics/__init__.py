"""Evaluators. Nothing here imports TensorFlow."""
