"""Scripts that are copied beside an exported kernel. They import nothing of costmodel."""
