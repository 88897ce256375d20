"""Other tuners' logs, read as JSON with none of those tools installed."""
