"""`python -m cnn.train` is `cnn train`."""

from cnn.app.cli import run
from cnn.app.commands.train import main

if __name__ == "__main__":
    run(main)
