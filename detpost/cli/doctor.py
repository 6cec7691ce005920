"""detpost doctor"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from detpost.cli import console, options
from detpost.cli.command import command

if TYPE_CHECKING:
    from detpost.gpu.driver import Driver
    from detpost.jobs.doctor.facts import Facts


@command("Check the installation and the GPU.", everyday="--json")
@options.as_json
@options.debug
def doctor(as_json: bool) -> int:
    """Try ONNX Runtime, its providers, the GPUs and the kernels, and give the commands that fix each fault.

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
        console.result(json.dumps({**_as_data(facts), "faults": list(map(asdict, faults))}, indent=2) + "\n")
    else:
        lines = [f"{label:<14}{text}" for label, text in _rows(facts)]
        for fault in faults:
            lines += ["", f"fault: {fault.cause}", *(f"  {command}" for command in fault.commands)]
        if not faults:
            lines += ["", "no faults found"]
        console.result("".join(escape(line) + "\n" for line in lines))
    return int(bool(faults))


def _as_data(facts: "Facts") -> dict[str, Any]:
    from dataclasses import asdict

    from msgspec import to_builtins

    data = asdict(facts)
    data["installer"] = to_builtins(facts.installer)
    for key in ("inference", "kernels", "providers"):
        data[key] = {name: error and error.message for name, error in data[key].items()}
    if facts.driver:
        data["driver"]["cards"] = data["driver"].pop("gpus")  # the JSON's name for them
    return data


def _rows(facts: "Facts") -> Iterator[tuple[str, str]]:
    runtime = facts.runtime
    yield "detpost", f"{facts.detpost}, Python {facts.python}, {facts.system}"
    for number, (name, version) in enumerate(facts.packages.items()):
        yield "" if number else "packages", f"{name} {version}"
    build = f"built for CUDA {runtime.cuda}" if runtime.cuda else "CPU build"
    yield "ONNX Runtime", "does not load" if runtime.error else f"{runtime.version}, {build}"
    if facts.cudnn:
        yield "cuDNN", "{}.{}".format(*facts.cudnn)
    yield from _gpu_rows(facts.driver)
    working = [name for name, error in facts.providers.items() if error is None]
    yield "providers", ", ".join(working) or "none"
    for name, error in facts.providers.items():
        if error:
            yield "", f"not {name}: {error}"
    for device, error in facts.inference.items():
        yield "inference", f"{device}: {error or 'ran a convolution'}"
    for device, error in facts.kernels.items():
        yield "kernels", f"{device}: {error or 'same results as the CPU'}"
    cache = facts.cache
    yield "cache", f"{cache.folder} (cannot be written: {cache.error})" if cache.error else cache.folder
    yield "default model", "cached" if cache.has_default_model else "not cached; its first use downloads it"


def _gpu_rows(driver: "Driver | None") -> Iterator[tuple[str, str]]:
    yield "driver", "runs CUDA up to {}.{}".format(*driver.cuda) if driver else "no NVIDIA driver"
    gpus = driver.gpus if driver else ()
    if not gpus:
        yield "GPUs", "none; detpost runs on the CPU"
    for index, gpu in enumerate(gpus):
        free = "an unknown part" if gpu.free_bytes is None else f"{gpu.free_bytes / 2**30:.1f}"
        memory = f"{free} of {gpu.total_bytes / 2**30:.1f} GiB free"
        yield f"cuda:{index}", "{}, compute capability {}.{}, {}".format(gpu.name, *gpu.capability, memory)
