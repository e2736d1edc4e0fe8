"""Short studies across packages, on their public names. Each ends in one report."""
