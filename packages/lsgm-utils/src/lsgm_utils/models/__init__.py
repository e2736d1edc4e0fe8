"""The networks: VAE backbones, score networks and the model that joins them."""
