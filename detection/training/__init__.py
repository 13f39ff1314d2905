"""Training a model: resolving its settings, assembling its parts, and the training loop."""
