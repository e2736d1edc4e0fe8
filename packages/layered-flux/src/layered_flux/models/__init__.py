"""The networks, the two codecs, and the model that joins them."""
