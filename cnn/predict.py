"""`python -m cnn.predict` is `cnn predict`."""

from cnn.app.cli import run
from cnn.app.commands.predict import main

if __name__ == "__main__":
    run(main)
