"""detpost post"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options
from detpost.errors import UsageError
from detpost.settings import Settings, parse_size


class _ManyImages(options.GroupedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let --images take all the paths that a shell pattern gives; click's options take a fixed number."""
        spread: list[str] = []
        for word in args:
            more = spread[-2:-1] == ["--images"] and not word.startswith("-")
            if more and not word.lower().endswith((".npy", ".npz")):
                spread.append("--images")
            spread.append(word)
        return super().parse_args(ctx, spread)


@click.command(cls=_ManyImages, short_help="Post-process outputs that another runtime saved.")
@click.argument("tensors", nargs=-1, required=True, metavar="TENSORS...", type=click.Path(readable=False))
@options.option("Pictures", "--images", "PATH...", "The pictures, as files or folders.", multiple=True)
@options.option("Pictures", "--size", "WxH", "Without the pictures: their size.")
@options.option("Model", "-m --model", "MODEL", "The .onnx file that was ported, or a card.")
@options.card
@options.card_facts
@options.selection
@options.run_folder
@options.style
@options.post_device
@options.debug
def post(
    tensors: tuple[str, ...],
    images: tuple[str, ...],
    size: str | None,
    model: str | None,
    out: Path | None,
    no_images: bool,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> int:
    """Turn raw outputs in .npy or .npz files into the report and run folder that `detect` gives.

    \b
    Examples:
      detpost post saved/ -m model.onnx --images photos/ -o port
      detpost post out.npy --layout yolov8 --size 1280x720
    """
    from detpost.detector.replay import Replay
    from detpost.formats.records import record_line
    from detpost.formats.report import report_block
    from detpost.jobs import post as job

    if bool(images) == (size is not None):
        raise UsageError("pass either the pictures with --images PATH... or their size with --size WxH")
    style = options.take_style(settings)
    work = job.plan_work(tensors, images, None if size is None else parse_size(size, "--size", 1_000_000))
    replay = Replay(model, Settings.from_options(settings))
    failed = len(work.unjoined)
    for record in job.post(work, replay, out, None if no_images else style, overwrite):
        console.result(record_line(record) + "\n" if as_json else report_block(record))
        failed += record.error is not None
    return int(failed > 0)
