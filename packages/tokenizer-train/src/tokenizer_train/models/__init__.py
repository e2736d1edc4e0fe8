"""The networks. Parameter names are those of the original Prologue checkpoints."""
