"""Write the config and API pages, and the frozen listing of the public surface."""

import argparse
import sys

from tools.reference.listing import breaks, listing
from tools.reference.packages import ROOT
from tools.reference.pages import pages

FROZEN = ROOT / "tests" / "data" / "api.txt"


def main() -> int:
    parser = argparse.ArgumentParser(prog="reference", description=__doc__)
    parser.add_argument("--accept-breaks", action="store_true", help="also drop lines that no longer hold")
    args = parser.parse_args()
    for page, text in pages().items():
        page.write_text(text, "utf-8")
    present = listing()
    if not args.accept_breaks and (broken := breaks(FROZEN.read_text("utf-8").splitlines(), present)):
        print(f"{FROZEN} is unchanged, since these would break:", *broken, sep="\n  ", file=sys.stderr)
        print("If none of them was released, repeat with --accept-breaks.", file=sys.stderr)
        return 1
    FROZEN.write_text("\n".join(present) + "\n", "utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
