#!/usr/bin/env python3
"""Print the command reference: python docs/make_commands.py > docs/commands.md"""

import click

from facecli.cli.main import cli

top = click.Context(cli, info_name="facecli", terminal_width=100, **cli.context_settings)
contexts = [top, *(click.Context(command, top, name) for name, command in cli.commands.items())]
print("# Commands\n\nMade from `--help` by `docs/make_commands.py`.")
for context in contexts:
    print(f"\n## {context.command_path}\n\n```text\n{context.get_help()}\n```")
