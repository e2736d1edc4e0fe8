"""`trainkeel doctor`, which tries every installed package on the device at hand."""
