import os
import sys

if __name__ == "__main__":
    # Python has put the current folder first, and its files must not stand in for our imports.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.devnull
    from gilmon.cli import main

    raise SystemExit(main())
