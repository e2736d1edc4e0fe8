"""Making environments, and stepping them in this process or in workers."""
