"""Training from scratch, and fine-tuning FLUX."""
