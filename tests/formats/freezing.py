"""What the scripts that write frozen samples share."""

import os
import shutil
import sys
import tempfile
from pathlib import Path


def freeze(write):
    """Call `write` in an empty folder, and pack that folder into the zip file that the command line names."""
    target = Path(sys.argv[1]).absolute()
    assert not target.exists(), "a frozen sample stays as it is"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write()
        shutil.make_archive(str(target.with_suffix("")), "zip")
