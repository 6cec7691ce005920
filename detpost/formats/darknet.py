"""The text of `darknet detector test -ext_output`."""

from collections.abc import Iterable, Iterator

from detpost.core.record import Record
from detpost.core.text import escape


def output_text(records: Iterable[Record]) -> Iterator[str]:
    for record in records:
        # Readers find a picture by this very wording. Records hold no times.
        yield f"{escape(record.title)}: Predicted in 0.000000 milli-seconds.\n"
        found = record.detections
        rows = zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
        for label, score, (left, top, right, bottom) in rows:
            place = (
                f"left_x: {left:4.0f}   top_y: {top:4.0f}   width: {right - left:4.0f}   height: {bottom - top:4.0f}"
            )
            yield f"{escape(label)}: {score:.0%}\t({place})\n"
