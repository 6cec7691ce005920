"""detpost post"""

from typing import Any

import click

from detpost.cli import options, progress
from detpost.cli.command import command


@command(
    "Post-process outputs that another runtime saved.", everyday="--images --size -m --layout --names --conf -o --json"
)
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
def post(tensors: tuple[str, ...], model: str | None, as_json: bool, **keywords: Any) -> int:
    """Turn raw outputs in .npy, .npz, .bin or .raw files into the report and run folder that `detect` gives.

    \b
    Examples:
      detpost post saved/ -m model.onnx --images photos/ -o port
      detpost post out.npy --layout yolov8 --size 1280x720
    """
    from detpost.jobs.post import job

    printer = progress.Printer(as_json)
    posted = job.write_posted(tensors, model, keywords, progress.with_bar, printer)
    return int(bool(posted.unjoined or printer.failed))
