"""`python -m cnn.check` is `cnn check`."""

from cnn.app.cli import run
from cnn.app.commands.check import main

if __name__ == "__main__":
    run(main)
