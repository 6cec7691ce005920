"""Read from the sources the times that records lack, as those of earlier releases and of other tools do."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from detpost.core.suffixes import is_video
from detpost.data.dataset import Dataset
from detpost.errors import ImageError


class SourceTimes:
    """Reads only files that are unchanged since the run. A video is opened once if its frames come together."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._video: tuple[str, datetime | None] | None = None  # the last one's key and start

    def taken(self, key: str, seconds: float | None) -> str | None:
        """Return when a photo was taken, or the frame at so many seconds into a video."""
        if is_video(key):
            return self._of_frame(key, seconds)
        path = self._unchanged_path(key)
        if path is None:
            return None
        from detpost.media.images import read_taken  # loads the image libraries, which most runs do not need

        return read_taken(path)

    def _of_frame(self, key: str, seconds: float | None) -> str | None:
        from detpost.media.capture_time import frame_taken

        if self._video is None or self._video[0] != key:
            self._video = key, self._start_of(key)
        return frame_taken(self._video[1], seconds)

    def _start_of(self, key: str) -> datetime | None:
        path = self._unchanged_path(key)
        if path is not None:
            from detpost.media.video import Video

            with suppress(ImageError), Video(Path(path)) as video:
                return video.started
        return None

    def _unchanged_path(self, key: str) -> str | None:
        """Another tool's results record nothing of their files, so the user's pairing of the two is trusted."""
        path = self._dataset.source_path(key)
        if path is None or self._dataset.coverage.identity_gap(key, path) is not None:
            return None
        return path
