"""Image sources: the places that images come from, one module for each kind.

To add a kind of source:

1. Write a module here with a subclass of `store.Store`. `arrays.ArrayStore` already serves anything that is one array,
   and `folders.FileStore` anything that holds one encoded file per image. `idx.py` is a short example.
2. Let `dispatch.py` choose it: in `_open_file` by extension, in `_open_folder` by content, or in `BUILT_IN` by name.

Splits, crops, batches and resuming then work for it. `listing`, `labels` and `label_tables` are helpers of the sources,
and the modules `parquet_*` are those of `parquet`.
"""

import lazy_loader

# __init__.pyi lists what the packages may import from this folder. Each name loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
