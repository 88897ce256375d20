"""Routines: C functions that stand in for calls into PyTorch which no formula can express.

A routine has no schedule, so it is no task. It takes any strides, and all its sizes at run time.
"""
