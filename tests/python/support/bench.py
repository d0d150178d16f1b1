"""Runs the command line in this process."""

import json

from ragtile._cli import app
from typer.testing import CliRunner


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def report_of(options, exit_code=0):
    result = run(f"bench --json {options}")
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout)
