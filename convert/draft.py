"""python -m convert.draft: `minicpm-edge convert`, for a draft alone."""

from minicpm_edge.cli.commands.convert import converter
from minicpm_edge.cli.console import run_command

main = converter("draft")

if __name__ == "__main__":
    run_command(main, "python -m convert.draft")
