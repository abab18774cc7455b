"""What a model's outputs mean: a class for each task."""
