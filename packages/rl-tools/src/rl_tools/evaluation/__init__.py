"""Scoring an agent, and showing what it does and predicts."""
