"""The diffusion of the latents: SDEs, training objectives, samplers and likelihoods."""
