"""`python -m cnn.evaluate` is `cnn evaluate`."""

from cnn.app.cli import run
from cnn.app.commands.evaluate import main

if __name__ == "__main__":
    run(main)
