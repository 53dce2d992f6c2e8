"""The arguments that every script takes."""

import argparse
from collections.abc import Callable
from pathlib import Path

import ttahooks

from support import folders, models


def parser_for(description: str, *, batch_size: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help=models.HELP)
    parser.add_argument("--data", type=Path, help=folders.HELP)
    parser.add_argument("--domains", nargs="+", help="only these domains, in this order")
    parser.add_argument("--severity", type=int, default=5, help="of CIFAR-C and ImageNet-C")
    parser.add_argument("--images", type=int, help="only the first so many of each domain")
    parser.add_argument("--batch-size", type=int, default=batch_size)
    return parser


def stream_for(args: argparse.Namespace, loaded: models.Loaded, stand_in: dict | None) -> list:
    """The part of the folder, or else of the stand-in, that the arguments ask for."""
    if args.data:
        stream = folders.read_stream(args.data, loaded.transform, args.domains, args.severity)
    elif unknown := set(args.domains or ()) - set(stand_in):
        raise SystemExit(f"Without --data there is no domain {min(unknown)!r}: choose from {', '.join(stand_in)}.")
    else:
        stream = {name: stand_in[name] for name in args.domains or stand_in}
    return ttahooks.first(stream, args.images)


def run(main: Callable[[], None]) -> None:
    """Show a mistake as its message, without a traceback."""
    try:
        main()
    except ttahooks.AdaptationError as error:
        raise SystemExit(str(error)) from error
