"""python -m convert.target: `minicpm-edge convert`, for a target alone."""

from minicpm_edge.cli.commands.convert import converter
from minicpm_edge.cli.console import run_command

main = converter("target")

if __name__ == "__main__":
    run_command(main, "python -m convert.target")
