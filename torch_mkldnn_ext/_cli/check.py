"""Print versions and CPU features, and run a numerical self-test."""

import argparse
import json
from typing import Any

from .._diagnostics.check import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _describe(result: dict[str, Any]) -> str:
    lines = []
    for key, value in result["environment"].items():
        lines.append(f"{key:18}{' '.join(value) if key == 'features' else value}")
    lines.append("")
    for test in result["tests"]:
        lines.append(f"{'ok' if test['passed'] else 'FAILED':8}{test['name']:32}{test['detail']}")
    return "\n".join([*lines, "", "The self-test passed." if result["passed"] else "The self-test FAILED."])


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    result = check()
    print(json.dumps(result, indent=2) if args.json else _describe(result))
    return 0 if result["passed"] else 1
