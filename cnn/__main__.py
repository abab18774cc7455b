"""`python -m cnn NAME` is `cnn NAME`."""

from cnn.app.cli import main

if __name__ == "__main__":
    main()
