"""Pure functions on boxes and features: batched, of static shape, and fit for XLA."""
