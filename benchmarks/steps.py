"""Time and peak memory of whole training steps: stock contiguous, channels_last, torch.compile, and ours."""

import argparse
import dataclasses
import json
from pathlib import Path

from blocks import BLOCKS
from contest import CONTENDERS, TUNED, Result, Workload, best_stock, compete
from families import FAMILIES
from networks import HEADLINE, IMAGES, OTHERS

from torch_mkldnn_ext._diagnostics.check import environment

Table = dict[str, dict[str, Result]]
GROUPS = {"others": OTHERS, "families": FAMILIES, "blocks": BLOCKS}


def draw(table: Table, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    styles = {"contiguous": "#c9ccd1", "channels_last": "#a3a8b0", "channels_last_tuned": "#70767f"}
    styles |= {"compile_tuned": "#e0a458", "ours": "#1f6fb5"}
    shown = [name for name in styles if name in next(iter(table.values()))]
    for i, name in enumerate(shown):
        places = [row + (i - (len(shown) - 1) / 2) * 0.18 for row in range(len(table))]
        pairs = [(results[name], best_stock(results)) for results in table.values()]
        label = {"ours": "torch_mkldnn_ext", "compile_tuned": "torch.compile, tuned"}.get(name, f"stock {name}")
        label = label.replace("_tuned", ", tuned")
        bars = speed.bar(
            places, [stock.seconds / own.seconds for own, stock in pairs], 0.17, color=styles[name], label=label
        )
        speed.bar_label(bars, fmt="%.1f", fontsize=8)
        bars = memory.bar(places, [own.megabytes / stock.megabytes for own, stock in pairs], 0.17, color=styles[name])
        memory.bar_label(bars, fmt="%.1f", fontsize=8)
    for axes, caption in ((speed, "Speed (higher is better)"), (memory, "Peak memory (lower is better)")):
        axes.set(title=caption, xticks=range(len(table)), xticklabels=list(table), ylabel="× the faster stock run")  # noqa: RUF001
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(shown), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADLINE), help=f"networks, or one of {list(GROUPS)}")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:-1])
    parser.add_argument("--bf16", action="store_true", help="run under CPU autocast, except ours_f32")
    parser.add_argument("--precision", choices=["ieee", "tf32", "bf16"], default="ieee", help="except ours_f32")
    parser.add_argument("--inference", action="store_true", help="forward only, in eval mode under no_grad")
    parser.add_argument("--batch", type=int, help="in place of each network's own")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", type=Path, default=Path("build/steps"), help="gets .json and .png appended")
    args = parser.parse_args()

    machine = environment()
    title = f"{machine['cpu']}, {machine['tier']}, {machine['threads']} threads, torch {machine['torch']}"
    print(f"{title}\n\n| Network | Contender | ms | First step, ms | MB | Speed | Against tuned | Memory |")
    print("|---|---|" + "--:|" * 6)
    table: Table = {}
    for name in GROUPS.get(args.names[0], args.names):
        batch, *size = (HEADLINE | OTHERS | FAMILIES | BLOCKS).get(name, IMAGES)
        factory = f"{'families' if name in FAMILIES else 'blocks' if name in BLOCKS else 'networks'}:{name}"
        workload = Workload(factory, (args.batch or batch, *size), args.bf16, args.inference, precision=args.precision)
        results = table[name] = compete(workload, args.contenders, args.rounds)
        base = best_stock(results)
        for contender, r in results.items():
            figures = f"{r.seconds * 1e3:.4g} | {r.first_seconds * 1e3:.0f} | {r.megabytes:.0f}"
            tuned = f"{best_stock(results, TUNED).seconds / r.seconds:.2f}x" if results.keys() & TUNED else ""
            ratios = f"{base.seconds / r.seconds:.2f}x | {tuned} | {r.megabytes / base.megabytes:.2f}x"
            print(f"| {name} | {contender} | {figures} | {ratios} |", flush=True)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    record = {"environment": machine, "bf16": args.bf16, "inference": args.inference, "results": table}
    Path(f"{args.out}.json").write_text(json.dumps(record, indent=1, default=dataclasses.asdict) + "\n")
    kind = f"{'bf16' if args.bf16 else 'f32'} {'inference' if args.inference else 'training step'}"
    draw(table, f"One {kind} on {title}", Path(f"{args.out}.png"))


if __name__ == "__main__":
    main()
