"""The typed settings and the YAML recipes. Nothing here imports TensorFlow."""
