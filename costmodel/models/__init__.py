"""Cost models: their inputs, their training and their scores."""
