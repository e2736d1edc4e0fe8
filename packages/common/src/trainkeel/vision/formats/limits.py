"""The limits on one stored image and on its label, which are checked before anything is decoded."""

MAX_PIXELS = 2**27  # The most pixels in one stored image.
MAX_IMAGE_BYTES = 2**31  # The most bytes of one image, encoded or decoded.
MAX_CLASSES = 2**20
