"""The built-in splitter, which takes a poster apart at its own resolution."""
