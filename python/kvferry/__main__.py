"""Runs the `kvferry` command for `python -m kvferry`."""

from ._main import main

if __name__ == "__main__":
    raise SystemExit(main())
