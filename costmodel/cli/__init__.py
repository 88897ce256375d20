"""The `costmodel` command: Hydra configuration in, progress bars, tables and plots out."""
