"""`python -m hvp`, the same as the `hvp` command."""

from hvp._cli import main

if __name__ == "__main__":
    main()
