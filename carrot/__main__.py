"""Runs the command line as `python -m carrot`."""

from carrot.cli.main import main

main()
