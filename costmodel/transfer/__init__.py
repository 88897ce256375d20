"""Moving to a new device: measuring its features, and adapting a cost model to it."""
