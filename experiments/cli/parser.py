"""The command line's arguments. This imports nothing heavy, so that --help is instant."""

import argparse
from pathlib import Path

_SHARED_MODULES = {"enter": "run", "cancel": "status", "publish": "report", "throughput": "costs"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="patchmerger",
        description="Accuracy for FLOPs in Vision Transformers, by patch size and token merging.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(
            handler=f"experiments.cli.{_SHARED_MODULES.get(name, name)}:{name}_command"
        )
        return own

    run = command("run", "Train a study's unfinished runs, and write its report.")
    _add_study(run)
    _add_launch(run)
    run.add_argument(
        "--compare", action="store_true", help="end by comparing with the committed results"
    )
    start = run.add_mutually_exclusive_group()
    start.add_argument(
        "--fresh", action="store_true", help="train again; earlier runs move to OUT/replaced"
    )
    start.add_argument(
        "--reuse-published", action="store_true", help="take the committed records as done"
    )

    enter = command("enter", "Rank your own reducer in the contest, on your ImageNet folder.")
    enter.add_argument("reducer", metavar="REDUCER", help="such as my_module:MyReducer")
    enter.add_argument("--data", metavar="DIR", required=True, help="with train/ and val/")
    _add_run_settings(enter, "runs/entry")
    _add_launch(enter)
    enter.set_defaults(compare=False, fresh=False, reuse_published=False)

    _add_folder(command("status", "Show which of a study's runs are done, under way or failed."))
    _add_folder(command("cancel", "Cancel a study's Slurm jobs, and no others."))
    _add_study(command("costs", "Report a study's FLOPs and parameters, with no training."))

    report = command("report", "Write tables and figures from records.")
    report.add_argument(
        "records", type=_path, nargs="+", metavar="DIR_OR_JSONL", help="several make one report"
    )
    report.add_argument(
        "--style", type=_path, metavar="FILE", help="a TOML file with a [report] table"
    )
    report.add_argument(
        "--out", type=_path, metavar="DIR", help="default: DIR/report, or runs/<study>/report"
    )

    throughput = command("throughput", "Time a study's variants on this machine, when it is quiet.")
    _add_folder(throughput)
    throughput.add_argument("--batch-size", type=_positive, metavar="N")
    throughput.add_argument("--threads", type=_positive, default=1, metavar="N")
    throughput.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    throughput.add_argument("--force", action="store_true", help="time them even if it is busy")
    _add_trust(throughput)

    show = command("show", "Draw each image in patches, and what a model merges in it.")
    _add_model(show)
    show.add_argument("images", type=_path, nargs="+", metavar="IMAGE")
    show.add_argument(
        "--out",
        type=_path,
        default=Path("merged.png"),
        metavar="FILE",
        help="a .png or .pdf, or a .npz of the arrays (default: %(default)s)",
    )

    predict = command("predict", "Write each image's label and its probability, as CSV.")
    _add_model(predict)
    predict.add_argument("images", type=_path, nargs="+", metavar="IMAGE_OR_FOLDER")
    predict.add_argument(
        "--out", type=_path, default="predictions.csv", metavar="FILE", help="default: %(default)s"
    )
    predict.add_argument("--top", type=_positive, default=1, metavar="K", help="labels an image")
    predict.add_argument("--batch-size", type=_positive, default=32, metavar="N")

    search = command(
        "search", "Find the token counts and image size that suit a model and a budget."
    )
    _add_model(search)
    search.add_argument("images", type=_path, nargs="+", metavar="IMAGE_OR_FOLDER")
    _add_budget(search)
    search.add_argument(
        "--speedup", type=float, metavar="X", help="a budget on this machine's clock"
    )
    search.add_argument("--batch-size", type=_positive, metavar="N", help="to time (default: 1)")
    search.add_argument(
        "--trials", type=_positive, metavar="N", help="schedules to try (default: 40)"
    )
    _add_image_count(search)
    search.add_argument(
        "--image-sizes",
        type=_sizes,
        metavar="PX,PX",
        help="default: the model's own, and some lower",
    )
    search.add_argument("--seed", type=int, default=0, metavar="N")
    search.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")

    export = command("export", "Write a model as one ONNX file, and check it in ONNX Runtime.")
    _add_model(export)
    export.add_argument("out", type=_path, metavar="OUT.onnx")
    _add_budget(export)
    export.add_argument(
        "--check-on",
        type=_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="IMAGE_OR_FOLDER",
        help="your own images, to check the file on as well as random ones",
    )
    _add_image_count(export)
    export.add_argument(
        "--int8", action="store_true", help="quantise, and report the agreement on your images"
    )

    publish = command("publish", "Copy a study's finished records into one file, to commit.")
    _add_folder(publish)
    publish.add_argument(
        "--to",
        type=_path,
        default=Path("experiments/results"),
        metavar="DIR",
        help="default: %(default)s",
    )
    publish.add_argument(
        "--replace", action="store_true", help="drop published results that differ from these"
    )
    return parser


def _add_study(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help="a shipped study's name, or a TOML file")
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="a folder of images, one subfolder a class; or a dataset's name",
    )
    parser.add_argument("--only", metavar="GRID,GRID", help="keep to the grids with these names")
    _add_run_settings(parser, "runs/<study>")


def _add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=_positive, metavar="N", help="runs at once (default: one a core or GPU)"
    )
    parser.add_argument(
        "--cluster", type=_path, metavar="FILE", help="submit to Slurm, with this file's settings"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and train nothing")


def _add_run_settings(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("--out", type=_path, metavar="DIR", help=f"default: {out}")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting, such as train.epochs=1; may be repeated",
    )

    _add_trust(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run's folder, a weight file or a hub name"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of vit.load_pretrained, such as gmacs=9 or like=NAME; may be repeated",
    )
    _add_trust(parser)


def _add_budget(parser: argparse.ArgumentParser) -> None:
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--flops-share", type=float, metavar="S", help="of the unmerged model's cost"
    )
    budget.add_argument("--gmacs", type=float, metavar="G", help="for one image")
    parser.add_argument("--reducer", metavar="NAME", help="default with a budget: adaptive")


def _add_image_count(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--images",
        dest="count",
        type=_positive,
        default=256,
        metavar="N",
        help="the most to read (default: 256)",
    )


def _add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="allow Python that lies in a study's folder, such as its copy of a reducer",
    )


def _add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=_path, metavar="DIR", help="a study's folder")


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text} names no known user's home folder") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number >= 1, not {text!r}")
    return int(text)


def _sizes(text: str) -> list[int]:
    return [_positive(side.strip()) for side in text.split(",")]
