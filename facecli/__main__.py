"""The entry point of `python -m facecli`."""

from facecli.cli.main import main

main()
