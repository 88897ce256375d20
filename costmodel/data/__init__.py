"""Reading, splitting, checking and replaying datasets."""
