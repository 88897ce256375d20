"""Choosing at run time among kernels or variants of a function, by the arguments of each call."""
