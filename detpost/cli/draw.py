"""detpost draw"""

from pathlib import Path
from typing import Any

import click

from detpost.cli import console, options, progress
from detpost.cli.options import PATH, option
from detpost.errors import UsageError
from detpost.settings import check_fraction


@click.command(cls=options.GroupedCommand, short_help="Draw a run again, without the model.")
@click.argument("run_path", metavar="RUN", type=PATH)
@option("Boxes", "--conf", "X", "Draw scores above this, down to the run's floor.  [default: the run's]", type=float)
@option("Boxes", "--classes", "A,B", "Draw only these names or ids.")
@option("Output", "-o --out", "FOLDER", "Takes images/ and crops/.  [default: RUN/drawn]", type=PATH)
@option("Output", "--crops", None, "Also save each box as an image, in a folder for its class.")
@option("Output", "--overwrite", None, "Replace files that are in the way.")
@option("Options", "--images", "FOLDER", "Where the images are.  [default: where they were]", type=PATH)
@options.max_pixels
@options.style
@options.debug
def draw(
    run_path: Path, conf: float | None, classes: str | None, out: Path | None, images: Path | None, **more: Any
) -> int:
    """Draw a run's images again from its records, with another threshold, other classes or another style.

    \b
    Examples:
      detpost draw runs/1 --conf 0.5
      detpost draw runs/1 --classes person --crops -o people
    """
    from detpost.core.labels import class_ids_for
    from detpost.jobs.draw import Redraw, redraw
    from detpost.media.video import INSTALL, has_pyav
    from detpost.runs.run import read_run
    from detpost.runs.sources import Sources
    from detpost.runs.tally import Tally

    check_fraction("conf", conf)
    style, run = options.take_style(more), read_run(run_path)
    root = images or run.source_root
    if root is None or not root.is_dir():
        raise UsageError(
            f"there is no folder {root}" if root else f"{run_path}: pass the pictures' folder with --images"
        )
    keys, names, total = set(), run.names, 0
    videos: set[str] = set()
    for record in run:
        keys.add(record.image)
        names = {**record.below.names, **record.detections.names} | names
        total += 1
        if record.frame is not None and record.image not in videos:
            if not has_pyav():
                raise UsageError(f"{record.image}: {INSTALL}")
            videos.add(record.image)
    if conf is not None and conf < (floor := run.info.settings.floor or 0):
        console.note(f"--conf {conf:g} is below the run's floor; no boxes under {floor:g} were recorded")
    wanted = None if classes is None else class_ids_for(classes, names)
    out = out or run.path.parent / "drawn"
    tally = Tally(folder=out)
    job = Redraw(run, Sources(root, sorted(keys)), out, style, conf, wanted, **more)
    for record in progress.with_bar(redraw(job), total):
        tally.add(record)
    console.note("\n".join(tally.summary()))
    return int(tally.failed > 0)
