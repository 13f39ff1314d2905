"""Uses a model to get more labels: from people who correct it, or from a teacher."""
