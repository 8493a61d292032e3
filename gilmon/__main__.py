import sys

if __name__ == "__main__":
    # Python has put the current folder first, and its files must not stand in for our imports.
    has_current_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    first = [sys.path.pop(0)] if has_current_folder else []
    from gilmon.cli import main

    sys.path[:0] = first if sys.argv[1:2] == ["run"] else []
    raise SystemExit(main())
