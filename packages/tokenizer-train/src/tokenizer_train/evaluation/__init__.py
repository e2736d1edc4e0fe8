"""The scores and pictures of tokenizers and priors, during training and after it."""
