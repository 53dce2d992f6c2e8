"""The docs' accuracy figures, other than the supplement's tables: python -m benchmarks.accuracy STREAM."""

import argparse
import os
from pathlib import Path

import ttahooks
from ttahooks import Recipe

from benchmarks import reference
from benchmarks.streams import CASES, CIFAR

VARIANTS = {
    "cotta-4": Recipe("cotta", views=4),
    "tent-all": Recipe("tent", params="all", lr=1e-3),
    "tent-bare": {"recipe": "tent", "guard": False},
    "lite-4-passes": {"recipe": "lite", "max_passes": 4},
    "lite-temporal": Recipe("lite").plus(ttahooks.TemporalConsistency()),
    "no-repair": Recipe("auto").without(ttahooks.InputRepair),
    "no-statistics": Recipe("auto").without(ttahooks.SettledStats),
    "no-centring": Recipe("auto").without(ttahooks.Centring),
    "no-views": Recipe("auto", views=0),
    "no-learning": Recipe("lite").plus(ttahooks.ViewEnsemble(alter="shift")),
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stream", choices=CASES)
    parser.add_argument("--data", help=f"the reference data's folder; by default ${reference.VARIABLE}")
    parser.add_argument(
        "--recipes", nargs="+", default=["source", "lite", "auto"], choices=[*Recipe.names(), *VARIANTS]
    )
    parser.add_argument("--domains", nargs="+", help="only these domains")
    parser.add_argument("--images", type=int, help="only the first so many of each domain")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seeds", type=int, help="so many runs, each in an order of its own")
    parser.add_argument("--depth", type=int, choices=[20, 32], default=20, help="of the CIFAR ResNet")
    parser.add_argument("--reference", action="store_true", help="fit one on the stream's source data")
    parser.add_argument("--mixed", action="store_true", help="shuffle the domains together")
    parser.add_argument("--no-guard", action="store_true")
    parser.add_argument("--separately", action="store_true", help="start each domain from the source")
    parser.add_argument("--save", type=Path, help="a .csv or .json file")
    parser.add_argument("--plot", type=Path)
    return parser


def main():
    parser = arguments()
    args = parser.parse_args()
    os.environ.update({reference.VARIABLE: args.data} if args.data else {})
    try:
        case = CASES[args.stream](args.images, **({"depth": args.depth} if args.stream in CIFAR else {}))
    except reference.MissingData as missing:
        parser.error(f"{args.stream} {missing}")
    if unknown := set(args.domains or ()) - case.stream.keys():
        parser.error(f"{args.stream} has no domain {', '.join(unknown)}: choose from {', '.join(case.stream)}")

    eata = {"eata": Recipe("eata", clean=reference.cifar10_source()[0])} if args.stream in CIFAR else {}
    recipes = {name: (VARIANTS | eata).get(name, name) for name in args.recipes}
    if args.reference and case.load_source_data is None:
        parser.error(f"{args.stream} has no source data for --reference")
    options = {"reference": ttahooks.fit_reference(case.model, case.load_source_data())} if args.reference else {}
    stream = {name: case.stream[name] for name in args.domains or case.stream}
    report = ttahooks.evaluate(
        case.model,
        recipes,
        ttahooks.mixed(stream) if args.mixed else stream,
        batch_size=args.batch_size or case.batch_size,
        rounds=args.rounds,
        seeds=args.seeds,
        reset=recipes if args.separately else (),
        guard=not args.no_guard,
        save=args.save,
        **case.options | options,
    )
    print(report)
    for recipe in recipes if args.rounds > 1 and not report.interrupted else ():
        print(f"{recipe} by round:", *(f"{report.mean(recipe, round + 1):.2f}" for round in range(args.rounds)))
    if args.plot:
        report.plot(args.plot)


if __name__ == "__main__":
    main()
