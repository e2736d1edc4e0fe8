"""The poster style of the generator: text, panels, clip art and photographs in varied layouts."""
