"""Logged episodes: reading them from files, Minari data sets and other runs, and writing them."""
