"""Faster copies of the RSSM's two loops.

The model is defined in `models/rssm.py`; change it there. A copy runs only while `guard.can_replace` finds that the
model is still the one that it was written from.
"""
