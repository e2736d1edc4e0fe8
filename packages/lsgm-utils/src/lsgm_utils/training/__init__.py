"""The trainers of the VAE (stage 1) and of the score-based prior (stage 2), with their regularisers."""
