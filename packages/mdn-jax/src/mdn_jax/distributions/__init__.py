"""The densities that networks emit, on transformed parameters. Nothing here has weights."""
