"""How a converted network's time and peak memory grow with the batch, or for unet3d with the volume."""

import argparse

from contest import Workload, compete
from networks import HEADLINE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADLINE), help=", ".join(HEADLINE))
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 3, 10], help="resnet50 needs 12 GB at 10")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print("| Network | Input | ms | MB | ms per usual input | MB per usual input |\n|---|---|--:|--:|--:|--:|")
    for name in args.names:
        for factor in args.factors:
            size = list(HEADLINE[name])
            size[2 if len(size) == 5 else 0] *= factor
            result = compete(Workload(f"networks:{name}", tuple(size)), ["ours"], args.rounds)["ours"]
            figures = [value / scale for scale in (1, factor) for value in (result.seconds * 1e3, result.megabytes)]
            print(f"| {name} | {'x'.join(map(str, size))} |", *(f"{value:.0f} |" for value in figures), flush=True)


if __name__ == "__main__":
    main()
