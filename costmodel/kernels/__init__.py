"""What the kernel families of every device share: lowering, code generation, schedules and plans."""
