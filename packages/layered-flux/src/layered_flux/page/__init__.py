"""The page of a result, on which its layers are looked at and its boxes are corrected."""
