"""What the doctor needs from torch and from JAX.

The core depends on neither, so each module here imports its library by name. Only a worker whose package computes with
that library imports the module.
"""
