"""Programs that TVM logged as lists of steps, replayed into plans without TVM."""
