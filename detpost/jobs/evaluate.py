"""`detpost eval`"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detpost.core.keywords import public
from detpost.core.text import html_table
from detpost.errors import UsageError, log
from detpost.evaluation import bands, text
from detpost.evaluation import evaluate as evaluating
from detpost.formats.load import Names, load_results, load_truth
from detpost.jobs.outputs import save_output
from detpost.runs.run import Run, path_of
from detpost.settings import PathLike, check_fraction, optional_path


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """How a run fares against ground truth. `str()` gives what `detpost eval` prints."""

    _evaluation: evaluating.Evaluation
    _study: bands.Study
    _image_folder: Path | None
    _min_ap: float | None

    @property
    def coco(self) -> dict[str, float | None]:
        """COCO's twelve figures, from "AP" to "ARl"."""
        return dict(self._evaluation.coco.figures)

    @property
    def passed(self) -> bool:
        """Whether `min_ap` holds."""
        ap = self.coco["AP"]
        return self._min_ap is None or (ap is not None and ap >= self._min_ap)

    @property
    def caveats(self) -> list[str]:
        """Why the figures may mislead; empty for a healthy run."""
        return [caveat.text for caveat in self._evaluation.caveats]

    @property
    def failed_images(self) -> list[str]:
        """Those that failed in the run. Their objects count as missed."""
        return list(self._evaluation.joined.unjoined["images_failed"])

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        figures = evaluating.as_json(self._evaluation) | {"bands": self._study.as_json(), "passed": self.passed}
        # JSON has no infinity, which is the q-risk of boxes without any error.
        return dict(json.loads(json.dumps(figures), parse_constant=lambda _: None))

    def to_html(self) -> str:
        """Return the self-contained page."""
        from detpost.evaluation.page import page

        return page(self._evaluation, self._image_folder, self._study.lines())

    def __str__(self) -> str:
        return "\n".join(text.text_lines(self._evaluation, self._study.lines()))

    def __repr__(self) -> str:
        return f"<Scores AP {text.figure(self.coco['AP'])}, AP50 {text.figure(self.coco['AP50'])}>"

    def _repr_html_(self) -> str:
        evaluation = self._evaluation
        coco = html_table([], [list(self.coco), list(map(text.figure, self.coco.values()))])
        lines = [*text.operating_points(evaluation), *evaluation.joined.warnings, *evaluation.notes]
        return coco + html_table(text.caveat_lines(evaluation) + lines, text.class_rows(evaluation))


@public
def evaluate(
    run: Run | PathLike,
    truth: PathLike,
    *,
    truth_names: Names = None,
    ignore_difficult: bool = False,
    conf: float | None = None,
    min_ap: float | None = None,
    images: PathLike | None = None,
    names: Names = None,
    box_format: str | None = None,
    html: PathLike | None = None,
    save_bands: PathLike | None = None,
) -> Scores:
    """Score a run, or a file of any format that `detpost eval` reads, against ground truth."""
    check_fraction("conf", conf)
    check_fraction("min_ap", min_ap)
    inputs, source = (path_of(run), Path(truth)), optional_path(images)
    labels = load_truth(inputs[1], images=source, names=truth_names)
    evaluation = evaluating.evaluate(
        load_results(inputs[0], images=source, names=names, box_format=box_format), labels, conf, ignore_difficult
    )
    study = bands.study(evaluation)
    scores = Scores(evaluation, study, source if source and source.is_dir() else None, min_ap)
    for warning in evaluation.joined.warnings:
        log.warning("warning: %s", warning)
    if html is not None:
        save_output(Path(html), scores.to_html(), inputs)
    if save_bands is not None:
        if study.fit is None:
            raise UsageError(f"there are no bands to save: {study.reason}")
        save_output(Path(save_bands), study.fit.to_json(), inputs)
    return scores
