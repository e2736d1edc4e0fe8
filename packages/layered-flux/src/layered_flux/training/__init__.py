"""The trainers of the diffusion models and of the poster splitter."""
