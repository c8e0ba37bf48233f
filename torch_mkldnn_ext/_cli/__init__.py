"""The command line. Each command is a module with `add_arguments` and `execute`, and its docstring is its help."""

import argparse

from . import bench, check, compare, run, tune


def main() -> int:
    parser = argparse.ArgumentParser("python -m torch_mkldnn_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"compare": compare, "run": run, "bench": bench, "check": check, "tune": tune}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args()
    status: int = modules[args.command].execute(args, commands.choices[args.command])
    return status
