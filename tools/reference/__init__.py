"""The reference pages and the listing of the public surface, made from the source."""
