"""Sources of simulations: tasks, tables and folders. Nothing here imports JAX unless a task does."""
