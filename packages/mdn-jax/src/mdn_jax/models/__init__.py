"""The networks, and the posterior that they make."""
