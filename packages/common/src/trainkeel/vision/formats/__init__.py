"""Decoders, one for each kind of image file.

`image_file` recognises a file by its first bytes and calls the decoder. To add a file format, write its decoder here,
call it from `read_header` and `decode`, and add its extension to `READABLE` in `sources/listing.py`.
"""

import lazy_loader

# __init__.pyi lists what the packages may import from this folder. Each name loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
