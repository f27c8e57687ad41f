"""`optimum-cli kvpass …`. The build installs this file in the namespace where optimum looks for commands."""

from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo


class KVPassCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="kvpass", help="Generate, serve, benchmark and quantise with kvpass.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        # No argument begins with this, so argparse passes on every flag, --help too.
        parser.prefix_chars = "\0"
        parser.add_argument("arguments", nargs=REMAINDER)

    def run(self) -> None:
        from kvpass.cli import main  # not at the top, which every optimum-cli command runs

        main(self.args.arguments, "optimum-cli kvpass")


REGISTER_COMMANDS = [KVPassCommand]
