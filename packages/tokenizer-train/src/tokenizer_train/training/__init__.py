"""The trainers of the tokenizer (stage 1) and of the prior (stage 2), with their losses and optimizers."""
