"""`python -m autopar` is the `autopar` command."""

from autopar.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
