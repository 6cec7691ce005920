"""From a detector's answer for one picture to its record."""

from detpost.core.bands import Bands
from detpost.core.candidates import Selection
from detpost.core.detections import Detections
from detpost.core.record import Record
from detpost.core.text import counted
from detpost.errors import ImageError
from detpost.runs.records import as_stored


def record_of(
    key: str, size_wh: tuple[int, int], found: Detections | ImageError, selection: Selection, bands: Bands | None = None
) -> Record:
    if isinstance(found, ImageError):
        return Record(key, error=str(found))
    above = found.scores > selection.conf32
    if found.invalid and not above.any():
        # With broken outputs, "nothing there" would be a guess.
        return Record(key, error=f"{counted(found.invalid, 'row')} of the model's output held NaN or infinity")
    if bands is not None:
        found = bands.predict(found, size_wh)
    return Record(key, *size_wh, as_stored(found[above]), as_stored(found[~above]))
