"""Where and how a model runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    card: int | None = None  # the CUDA card that runs the model; None for the CPU
    post_card: int | None = None  # likewise for post-processing
    batch: int = 1
    threads: int = 1  # of one inference on the CPU

    @property
    def device(self) -> str:
        return device_name(self.card)

    @property
    def post_device(self) -> str:
        return device_name(self.post_card)


def device_name(card: int | None) -> str:
    return "cpu" if card is None else f"cuda:{card}"
