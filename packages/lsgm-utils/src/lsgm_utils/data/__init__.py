"""Arrays of latents, and the preparation of images for a VAE."""
