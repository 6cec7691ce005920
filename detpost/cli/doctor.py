"""detpost doctor"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from detpost.cli import console, options

if TYPE_CHECKING:
    from detpost.jobs.doctor.facts import Facts


@click.command(cls=options.GroupedCommand, short_help="Check the installation and the GPU.")
@options.as_json
@options.debug
def doctor(as_json: bool) -> int:
    """Try ONNX Runtime, the GPUs and the kernels, and give the command that mends each fault.

    Exits with 1 if there is a fault. Having no GPU is not one.

    \b
    Examples:
      detpost doctor
      detpost doctor --json > machine.json
    """
    import json
    from dataclasses import asdict

    from detpost.core.text import escape
    from detpost.jobs.doctor.facts import gather
    from detpost.jobs.doctor.faults import faults_of

    facts = gather()
    faults = faults_of(facts)
    if as_json:
        # The JSON's key for the GPUs is "cards".
        data = asdict(
            facts, dict_factory=lambda pairs: {"cards" if key == "gpus" else key: value for key, value in pairs}
        )
        console.result(json.dumps({**data, "faults": list(map(asdict, faults))}, indent=2) + "\n")
    else:
        lines = [f"{label:<14}{text}" for label, text in _rows(facts)]
        for fault in faults:
            lines += ["", f"fault: {fault.cause}", *(f"  {command}" for command in fault.commands)]
        lines += [] if faults else ["", "no faults found"]
        console.result("".join(escape(line) + "\n" for line in lines))
    return int(bool(faults))


def _rows(facts: "Facts") -> Iterator[tuple[str, str]]:
    runtime, driver, cache = facts.runtime, facts.driver, facts.cache
    yield "detpost", f"{facts.detpost}, Python {facts.python}, {facts.system}"
    for number, (name, version) in enumerate(facts.packages.items()):
        yield "" if number else "packages", f"{name} {version}"
    build = f"built for CUDA {runtime.cuda}" if runtime.cuda else "CPU build"
    yield "ONNX Runtime", "does not load" if runtime.error else f"{runtime.version}, {build}"
    if facts.cudnn:
        yield "cuDNN", "{}.{}".format(*facts.cudnn)
    yield "driver", "runs CUDA up to {}.{}".format(*driver.cuda) if driver else "no NVIDIA driver"
    gpus = driver.gpus if driver else ()
    if not gpus:
        yield "GPUs", "none; detpost runs on the CPU"
    for index, gpu in enumerate(gpus):
        free = "an unknown part" if gpu.free_bytes is None else f"{gpu.free_bytes / 2**30:.1f}"
        memory = f"{free} of {gpu.total_bytes / 2**30:.1f} GiB free"
        yield f"cuda:{index}", "{}, compute capability {}.{}, {}".format(gpu.name, *gpu.capability, memory)
    for device, error in facts.inference.items():
        yield "inference", f"{device}: {error or 'ran a convolution'}"
    for device, error in facts.kernels.items():
        yield "kernels", f"{device}: {error or 'same results as the CPU'}"
    yield "cache", cache.folder + (f" (cannot be written: {cache.error})" if cache.error else "")
    yield "default model", "cached" if cache.has_default_model else "not cached; its first use downloads it"
