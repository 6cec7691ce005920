"""The model that is being identified, and the readings that are proposed for it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice

import numpy as np
from msgspec import structs

from detpost.errors import ModelError
from detpost.model.card import Input, Table
from detpost.model.identify.evidence import Clues, Verdict
from detpost.model.identify.experiment import Experiment, Sample, Trial
from detpost.model.identify.inputs import VALUE_RANGES, range_suits
from detpost.model.identify.readings import Reading
from detpost.model.identify.scored_boxes import CONFIDENT, ENOUGH_BOXES, FAIR_SCORE
from detpost.model.identify.views import ProbeImage

_CLOSE_FIT = 0.8  # that a reading needs if no family vouches for it, and anchors to count as confirmed
_ENOUGH_IMAGES = 7  # of the user's, with their variants
_MOST_IMAGES = 10  # with the probe's two
_MOST_PICKED = 3
_CLEAR_SCORE = 0.85


@dataclass(eq=False)
class Proposal:
    """A reading with one way of preprocessing, and what the tests have shown of it so far."""

    verdict: Verdict
    input: Table
    is_listed: bool = True  # the family's card lists this preprocessing
    is_first_choice: bool = True  # of the ways to feed this reading, it is the first that suits the first layer
    trials: dict[ProbeImage, Trial] = field(default_factory=dict)
    priors: str = ""  # what measuring the priors' sizes showed
    unfitted: tuple[tuple[float, float], ...] = ()  # the anchors that found nothing, while the others were fitted

    @property
    def reading(self) -> Reading:
        return self.verdict.reading

    @property
    def image(self) -> ProbeImage | None:
        """The image of the trial that shows most."""
        images = (image for image in self.trials if not self._is_outvoted(self.trials[image]))
        return max(images, key=lambda image: self.trials[image].weight, default=None)

    @property
    def trial(self) -> Trial:
        image = self.image
        return Trial() if image is None else self.trials[image]

    def _is_outvoted(self, trial: Trial) -> bool:
        """Return whether a failure rests on too little to stand against what the other images show."""
        if trial.status != "failed" or trial.decisive or trial.objects is None:
            return False
        if not trial.moved and trial.objects.best_score < FAIR_SCORE:  # false boxes come and go as the image moves
            return any(other.status == "passed" for other in self.trials.values())
        failed = [other for other in self.trials.values() if other.status == "failed"]
        boxes = sum(len(other.objects.scores) for other in failed if other.objects is not None)
        judged = sum(other.fit is not None for image, other in self.trials.items() if not image.is_variant)
        return boxes < ENOUGH_BOXES and judged > 2 * len(failed)

    @property
    def labels(self) -> tuple[tuple[str, int], ...]:
        """The known objects that were found in any trial, each with the model's class id."""
        return tuple(label for trial in self.trials.values() for label in trial.labels)

    @property
    def fits_well(self) -> bool:
        return self.trial.confirmed and (self.trial.fit or 0) > _CLOSE_FIT

    @property
    def is_confirmed(self) -> bool:
        """Whether the experiment has confirmed it, as firmly as its open points demand."""
        if not self.verdict.findings.unproven:
            return self.trial.confirmed
        # Among so many readings, one may fit a variant by luck, as swapped sizes do on a square object.
        return self.fits_well and self.image is not None and not self.image.is_variant

    @property
    def has_priors(self) -> bool:
        """Whether the boxes' sizes rest on anchors, or on SSD's priors, which are not in the file."""
        output = self.reading.output
        return self.reading.assumes_anchors or (output.coding == "prior" and output.variances != (1, 1))

    def reads_as(self, other: "Proposal") -> bool:
        """Return whether both read the outputs alike, in whatever order they list them. No test sees half a pixel."""
        ours, theirs = self.reading.output, other.reading.output
        alike = structs.replace(ours, tensors=theirs.tensors, pixel_offset=theirs.pixel_offset)
        return {*ours.tensors} == {*theirs.tensors} and alike == theirs

    @property
    def columns(self) -> frozenset[object]:
        """What each output's columns hold."""
        return frozenset((tensor.names, tensor.columns) for tensor in self.reading.output.tensors)

    @property
    def decoding(self) -> tuple[object, ...]:
        """A value that is equal for readings that decode the same columns in the same way, anchors apart."""
        output = self.reading.output
        boxes = output.coding, output.y_first, output.units, output.anchor_major
        return self.columns, self.reading.rows, boxes, output.activation, output.background, output.nms


@dataclass
class Subject:
    """The model that is being identified, and the images that it can be tested on."""

    experiment: Experiment
    all_images: Callable[[], Iterator[ProbeImage]]  # the probe's, and then the user's in any order
    # Turns a family's [input] into the one to test with. What a card or a config states overrides it.
    input_for: Callable[[Table], Input]
    sample: Sample  # of the first image
    clues: Clues
    _picked: list[ProbeImage] = field(default_factory=list)

    def images(self) -> Iterator[ProbeImage]:
        """Yield the images to test on. Each takes several inferences, so of many, only the first few are used."""
        yield from islice(self.all_images(), _MOST_IMAGES)
        yield from self._picked

    def pick_clearer_images(self, proposal: Proposal) -> bool:
        """Add those of the unused images in which a reading finds the clearest objects. Returns whether any is."""
        further = list(islice(self.all_images(), _MOST_IMAGES, None))
        if not further:
            return False
        clearest = self.by_clarity(proposal, self.all_images())[:_MOST_PICKED]
        self._picked = [image for image in clearest if image in further]
        return bool(self._picked)

    def by_clarity(self, proposal: Proposal, images: Iterable[ProbeImage]) -> list[ProbeImage]:
        """Return the images in which a reading finds an object, by their best score. Clear ones keep their order."""
        spec = self.input_for(proposal.input)
        scores = {
            image: self.experiment.boxes(image, proposal.reading.output, spec, "base").best_score for image in images
        }
        return sorted(
            (image for image in scores if scores[image] >= CONFIDENT),
            key=lambda image: -min(scores[image], _CLEAR_SCORE),
        )

    def images_and_variants(self) -> Iterator[ProbeImage]:
        """Yield the images. If the user gave few, variants follow, so that no result hangs on one view of one box."""
        examples = []
        for image in self.images():
            yield image
            if not image.objects:
                examples.append(image)
        if self.experiment.live and len(examples) < _ENOUGH_IMAGES:
            variants = chain.from_iterable(zip(*(image.variants for image in examples), strict=True))
            yield from islice(variants, _ENOUGH_IMAGES - len(examples))

    def responds(self) -> bool:
        """Return whether the outputs can depend on the image. A traced network does, even if it finds nothing."""
        if not self.experiment.live or self.clues.origins.forms:
            return self.experiment.live
        moved = self.experiment.sample(next(self.images()), self.input_for({}), "moved").arrays
        return any(not np.array_equal(array, moved[name], equal_nan=True) for name, array in self.sample.arrays.items())

    def suits(self, table: Table) -> bool:
        return range_suits(self.clues.origins.spread, self.input_for(table))

    def is_opposed(self, table: Table) -> bool:
        """Return whether the first layer's biases point to a range on the other side of zero."""
        return self.clues.origins.expects_negatives not in (None, any(self.input_for(table).mean))

    def suitable_ranges(self) -> list[Table]:
        """List the distinct value ranges that suit the first layer, the likeliest first."""
        return self.distinct([table for table in VALUE_RANGES if self.suits(table)])

    def distinct(self, tables: list[Table]) -> list[Table]:
        """Drop the tables that feed the model as an earlier one does, as when a card states the range."""
        specs = list(map(self.input_for, tables))
        return [table for index, table in enumerate(tables) if specs[index] not in specs[:index]]

    def tested(self, verdict: Verdict, table: Table, image: ProbeImage) -> Proposal:
        """Test a reading that no family vouches for. Among many, one may pass by luck, so a pass must be repeated."""
        test = partial(self.experiment.test_once, output=verdict.reading.output, spec=self.input_for(table))
        try:
            trial = test(image)
            if trial.confirmed and trial.fit is not None:
                trial = replace(trial, fit=(trial.fit + (test(image.reframed).fit or 0)) / 2)
        except ModelError as error:
            trial = Trial(reason=str(error))
        return Proposal(verdict, table, is_listed=False, is_first_choice=False, trials={image: trial})
