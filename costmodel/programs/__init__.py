"""The programs of a task on a device: spaces of schedules, sources, plans, check data and callable kernels."""
