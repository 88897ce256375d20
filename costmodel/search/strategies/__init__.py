"""Search strategies, one to a file. They ask and are told, and never touch a device or a file."""
