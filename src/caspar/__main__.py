"""`python -m caspar`."""

from caspar.cli import main

if __name__ == "__main__":
    main()
