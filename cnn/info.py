"""`python -m cnn.info` is `cnn info`."""

from cnn.app.cli import run
from cnn.app.commands.info import main

if __name__ == "__main__":
    run(main)
