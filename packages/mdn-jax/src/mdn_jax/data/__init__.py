"""Where simulations come from: tasks, tables and folders. Nothing here imports JAX unless a task does."""
