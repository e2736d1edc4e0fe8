"""The trainers of both stages."""
