"""Imports other tuners' logs. They are read as JSON, with none of those tools installed."""
