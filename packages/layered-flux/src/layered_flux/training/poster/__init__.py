"""Training the two networks of the built-in splitter."""
