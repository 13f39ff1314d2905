"""The layers that networks are put together from."""
