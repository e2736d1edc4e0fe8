"""Between Gymnasium spaces and the tensors of the networks."""
