"""Converting between Gymnasium spaces and the tensors of the networks."""
