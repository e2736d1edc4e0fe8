"""The poster style of the generator: text, panels, clip art and photographs in varied layouts.

A design follows from its seed through the order of the random draws. Adding, removing or reordering a draw changes
every design, even if the drawn value is not used.
"""
