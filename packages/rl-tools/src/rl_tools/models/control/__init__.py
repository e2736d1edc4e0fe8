"""The control agent, for tasks whose observation vector is the whole state."""
