"""Rerun the tables of the CoTTA supplement (Wang et al., CVPR 2022), with the bare methods.

With no model and data it uses small networks trained on the spot, and the guard, because a mirror changes a digit.
"""

from pathlib import Path

import ttahooks
from ttahooks import AugmentedPseudoLabel, LwF, ParamSelector, Recipe, StochasticRestore

from support import command_line, models, stand_ins
from support.authors import authors_augmentation


def tables(cotta: Recipe) -> dict[str, dict[str, Recipe]]:
    tent = Recipe("tent")
    return {
        "a1": {
            "source": Recipe("source"),
            "tent": tent,
            "tent-all": tent.replace(params="all"),
            "tent-all*": tent.replace(params=ParamSelector("all", exclude="last_layer"), lr=1e-5),
            "cotta-bn": cotta.replace(params="norm"),
            "cotta": cotta,
        },
        "a2": {
            "tent": tent,
            **{f"tent-all-{lr}": tent.replace(params="all", lr=float(lr)) for lr in ("1e-3", "1e-4", "1e-5", "1e-6")},
            "cotta": cotta,
        },
        "a3": {"no-views": cotta.without(AugmentedPseudoLabel), "no-threshold": cotta.replace(threshold=1)},
        "a4": {"source": Recipe("source"), "bn": Recipe("bn"), "tent": tent, "cotta": Recipe("cotta")},
        "lwf": {"cotta": cotta, "lwf": cotta.replace(StochasticRestore, LwF())},
        "p": {f"p={p}": cotta.replace(restore=p) for p in (0, 0.0001, 0.001, 0.01, 0.1)},
        "alpha": {f"alpha={alpha}": cotta.replace(decay=alpha) for alpha in (0.99, 0.995, 0.999, 0.9995, 0.9999)},
        "baselines": {
            **{name: Recipe(name) for name in ("bn", "bn-alpha", "pseudo-label")},
            "tent-online": tent,
        },
    }


def main() -> None:
    parser = command_line.parser_for(__doc__, batch_size=None)
    names = list(tables(Recipe("cotta")))
    parser.add_argument("table", nargs="?", choices=names, default="a1")
    parser.add_argument("--rows", nargs="+", help="only these rows of the table")
    parser.add_argument("--views", type=int, help="for classification; the paper has 32")
    parser.add_argument("--authors-augmentation", action="store_true", help="in place of the default views")
    parser.add_argument("--rounds", type=int, help="by default 10 for a4, and otherwise 1")
    parser.add_argument("--save", type=Path, help="a .csv or .json file")
    args = parser.parse_args()
    if bool(args.model) != bool(args.data):
        parser.error("--model and --data go together")

    dense = args.table == "a4"
    cotta = Recipe("cotta", views=args.views, augment=authors_augmentation if args.authors_augmentation else None)
    rows = tables(cotta)[args.table]
    if unknown := set(args.rows or ()) - set(rows):
        parser.error(f"{args.table} has no row {min(unknown)!r}: choose from {', '.join(rows)}")
    rows = {name: rows[name] for name in args.rows or rows}

    if args.model:
        loaded, stand_in = models.load_model(args.model, dense=dense), None
    else:
        model, stand_in = stand_ins.texture_task(args.images or 4) if dense else stand_ins.digit_task()
        loaded = models.Loaded(model)
    report = ttahooks.evaluate(
        loaded.model,
        rows,
        command_line.stream_for(args, loaded, stand_in),
        batch_size=args.batch_size or (1 if dense else 50),
        rounds=args.rounds or (10 if dense else 1),
        reset={"tent-online"} & set(rows),
        guard=not args.model,
        normalize=loaded.normalize,
        save=args.save,
    )
    print(report)


if __name__ == "__main__":
    command_line.run(main)
