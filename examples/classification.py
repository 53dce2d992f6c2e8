"""Compare recipes on a pretrained classifier.

With no arguments: timm's ResNet-18 on crops of a few photographs in changing weather. Those crops are model-labelled,
so the error there is how often a prediction differs from the unadapted model's in clear weather.
"""

import ttahooks

from support import command_line, models, stand_ins


def main() -> None:
    parser = command_line.parser_for(__doc__, batch_size=32)
    parser.add_argument("--recipes", nargs="+", default=["source", "tent", "auto"], choices=ttahooks.Recipe.names())
    parser.add_argument("--save", help="a .csv or .json file")
    parser.add_argument("--plot", help="a picture of the error over time")
    args = parser.parse_args()

    loaded = models.load_model(args.model or "timm/resnet18.a1_in1k")
    stand_in = None if args.data else stand_ins.photo_stream(loaded, args.images or 64)
    stream = command_line.stream_for(args, loaded, stand_in)
    report = ttahooks.evaluate(
        loaded.model, args.recipes, stream, batch_size=args.batch_size, normalize=loaded.normalize, save=args.save
    )
    if stand_in:
        print("Model-labelled crops: the error is measured against the source model in clear weather.")
    print(report)
    if args.plot:
        report.plot(args.plot)


if __name__ == "__main__":
    command_line.run(main)
