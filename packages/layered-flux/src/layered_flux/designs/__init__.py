"""Layered designs, with the boxes and pictures that they are made of."""
