"""Taking an agent out of torch."""
