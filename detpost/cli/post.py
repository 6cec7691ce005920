"""detpost post"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from detpost.cli import options, progress
from detpost.errors import UsageError
from detpost.settings import Settings, parse_size

if TYPE_CHECKING:
    from detpost.core.record import Record


@click.command(cls=options.GroupedCommand, short_help="Post-process outputs that another runtime saved.")
@click.argument("tensors", nargs=-1, required=True, metavar="TENSORS...", type=click.Path(readable=False))
@options.option("Images", "--images", "PATH...", "The images, as files or folders.", multiple=True)
@options.option("Images", "--size", "WxH", "Without the images: their size.")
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
    from detpost.jobs.post import job
    from detpost.jobs.post.replay import Replay

    if bool(images) == (size is not None):
        raise UsageError("pass either the pictures with --images PATH... or their size with --size WxH")
    style = options.take_style(settings)
    work = job.plan_work(tensors, images, None if size is None else parse_size(size, "--size", 1_000_000))
    replay = Replay(model, Settings.from_options(settings))
    failed = len(work.unjoined)
    # Records are small, and a batch's order need not be that of the keys.
    records = sorted(progress.with_bar(job.decode(work, replay), work.expected), key=lambda record: record.image)

    def written() -> Iterator["Record"]:
        nonlocal failed
        for record in job.write(records, work, replay, out, None if no_images else style, overwrite):
            failed += record.error is not None
            yield record

    progress.show(written(), len(records), as_json, stop_unread=False)
    return int(failed > 0)
