"""Python runs this first in every process of an emulated host, so that any of them can build and launch kernels."""

from host_library import keep_sources

keep_sources(setattr)
