"""What to compute: operators, their reference results, and the task lists of networks."""
