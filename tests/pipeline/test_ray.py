import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

import detpost
from detpost.drawing import fonts
from detpost.errors import DeviceError, UsageError
from detpost.pipeline.ray import start
from detpost.pipeline.ray.nodes import WorkerSlot, worker_slots
from detpost.settings import Settings
from tests import graphs

needs_ray = pytest.mark.skipif(not find_spec("ray") or os.name != "posix", reason="needs the ray extra, and POSIX")
COMMAND = ("photos", "-m", "private/model.onnx", "-o")

# Runs in every process of the cluster, where a file's name decides what goes wrong.
FAULTS = """
import os, sys

def on_open(event, args):
    path = str(args[0]) if event == "open" else ""
    if os.path.basename(os.path.dirname(path)) == "private":
        raise PermissionError(path)
    if path.endswith("fatal.png") or path.endswith("once.png") and not os.path.exists(path + ".died"):
        os.mkdir(path + ".died") if path.endswith("once.png") else None
        os._exit(1)
    if path.endswith("node.png") and "SECOND_NODE" in os.environ:
        os.kill(os.getppid(), 9)  # this worker's raylet
        os._exit(1)

def stat(path, *rest, real=os.stat, **how):
    if str(path).endswith("unseen.png") and "SECOND_NODE" in os.environ:
        raise FileNotFoundError(path)
    return real(path, *rest, **how)

sys.addaudithook(on_open)
os.stat = stat
"""


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "sitecustomize.py").write_text(FAULTS)
        auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        env = os.environ | auth | dict.fromkeys(("RAY_TMPDIR", "TMPDIR", "DETPOST_CACHE"), folder)
        env["PYTHONPATH"] = os.pathsep.join([folder, str(Path(__file__).parents[2])])
        command = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            address = next(line.split()[1] for line in process.stdout if line.startswith("address"))
            assert address.startswith("127.0.0.1:")
            yield address, auth


@pytest.fixture
def photos(cli, write_image):
    Path("private").mkdir()
    graphs.brightness_model("private/model.onnx")
    for number in range(40):
        write_image(f"photos/{number:02}.png", level=100 + 3 * number)


def apart(*args, env=None, before=(), code="pass"):
    """Run the command line in a process of its own, after `code` and behind the command `before`."""
    program = f"import detpost.cli.main; {code}; detpost.cli.main.main()"
    command = [*before, sys.executable, "-c", program, *COMMAND, *args]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=180)


def results(folder):
    paths = [Path(folder, "report.txt"), *Path(folder).glob("*.jsonl"), *Path(folder, "images").iterdir()]
    return {path.name: path.read_bytes() for path in paths}


@needs_ray
def test_a_local_ray_gives_a_plain_runs_bytes_and_keeps_to_loopback(cli, photos):
    Path("photos/broken.png").write_bytes(b"no image")
    plain = cli(*COMMAND, "plain")
    tracer = ["strace", "-f", "--seccomp-bpf", "-s0", "-o", "trace", "-e", "trace=connect,bind,sendto"]
    traced = shutil.which("strace") and not subprocess.run([*tracer, "true"], capture_output=True).returncode
    run = apart("out", "--ray", before=tracer if traced else (), env={"RAY_ADDRESS": "127.0.0.1:1"})
    assert (run.returncode, run.stdout) == (1, plain.out), run.stderr
    assert results("out") == results("plain")
    assert run.stderr.splitlines()[:-2] == plain.err.splitlines()[:-2]  # all but the time and the folder
    if traced:
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]*)"', Path("trace").read_text()))
        assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@needs_ray
def test_ctrl_c_leaves_no_process_and_a_plain_run_goes_on(cli, photos, interruptible):
    import ray  # noqa: F401, I001  (brings psutil)
    import psutil

    for number in range(1000):  # more report than a pipe holds, so the run cannot end unread
        shutil.copy("photos/30.png", f"photos/{number:0100}.png")
    command = [sys.executable, "-m", "detpost", *COMMAND, "out", "--no-images", "--ray"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors.splitlines()[1:]) == (130, [b"", b"interrupted; what was finished is kept"])
    alive = psutil.wait_procs(children, timeout=1)[1]
    assert children and not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    resumed = cli(*COMMAND, "out", "--no-images")
    assert "kept from before" in resumed.err and resumed.out == cli(*COMMAND, "plain", "--no-images").out


@needs_ray
def test_a_killed_job_takes_its_ray_and_its_temporary_folder_along(photos):
    for number in range(1000):
        shutil.copy("photos/30.png", f"photos/{number:0100}.png")
    command = [sys.executable, "-m", "detpost", *COMMAND, "out", "--no-images", "--ray"]
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        env = os.environ | {"TMPDIR": temporary}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout.readline() and list(Path(temporary).glob("ray*"))
            process.kill()
            errors = process.communicate(timeout=60)[1]  # the driver shares stderr, so this waits for it too
        assert b"Traceback" not in errors and not list(Path(temporary).glob("ray*"))


@needs_ray
def test_the_callers_process_is_not_touched_by_ray(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray._private", None)  # so that importing Ray here would fail
    environments = []

    def watch(records, total):
        environments.append(dict(os.environ))
        return records

    detpost.detect("photos", "private/model.onnx", out="plain")
    before = dict(os.environ)
    detpost.detect("photos", "private/model.onnx", out="out", ray=True, progress=watch)
    assert environments == [before] and results("out") == results("plain")


def test_a_ray_without_the_names_that_keep_it_on_loopback_is_refused():
    with pytest.raises(UsageError, match="cannot be kept on loopback"):
        start._override(SimpleNamespace(), "start_api_server", None)


@needs_ray
def test_two_nodes_resume_a_plain_run_and_outlive_a_killed_worker(cli, photos, write_image, cluster):
    model = "private/model.onnx"
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    Path("private/names.txt").write_text("ant\nbee\ncow\n")
    shutil.copy(fonts._BUILT_IN.with_stem("Roboto-Bold"), "private/font.ttf")
    options = ("--font", "private/font.ttf", "--names", "private/names.txt")
    assert Path("private/weights.bin").stat().st_size
    cli(*COMMAND, "out", *options)
    for number in range(40):
        write_image(f"photos/{number:02}{'once' if number == 20 else 'new'}.png", level=250 - number)
    plain = cli(*COMMAND, "plain", *options)
    run = apart("out", *options, "--ray", cluster[0], env=cluster[1])
    assert (run.returncode, run.stdout) == (0, plain.out), run.stderr
    assert Path("photos/20once.png.died").exists() and results("out") == results("plain")
    assert "40 kept from before" in run.stderr and len(run.stderr.splitlines()) == len(plain.err.splitlines())
    workers = json.loads(Path("out/run.json").read_text())["devices"]["ray_workers"]
    assert [worker["device"] for worker in workers] == ["cpu", "cpu"]


@needs_ray
def test_an_image_that_always_kills_its_worker_fails_alone(photos, write_image, cluster):
    write_image("photos/fatal.png")
    run = apart("out", "--json", "--ray", cluster[0], env=cluster[1])
    records = [json.loads(line) for line in run.stdout.splitlines()]
    assert run.returncode == 1 and len(records) == 41, run.stderr
    assert [record["image"] for record in records if record.get("error")] == ["fatal.png"]


@needs_ray
@pytest.mark.parametrize(
    ("code", "told"), [("pass", "cannot see .*unseen.png"), ("detpost.__version__ = '0'", "install detpost 0 there")]
)
def test_a_node_that_cannot_do_the_job_is_told_at_the_start(photos, write_image, cluster, code, told):
    write_image("photos/sub/unseen.png")
    run = apart("out", "--ray", cluster[0], env=cluster[1], code=code)
    assert run.returncode == 2 and re.search(told, run.stderr) and not Path("out").exists(), run.stderr


@needs_ray
def test_a_provider_and_its_options_reach_the_workers(photos, cluster):
    """Only the detector that is given both can refuse them, and the job's own is given neither."""
    run = apart("out", "--ray", cluster[0], "--provider", "cpu", "--provider-option", "colour=red", env=cluster[1])
    assert run.returncode == 2 and "takes no --provider-option, but colour was given" in run.stderr, run.stderr


@needs_ray
def test_a_lost_node_changes_nothing(cli, photos, cluster):
    """The last to use the cluster."""
    for path in list(Path("photos").iterdir())[::2]:
        path.rename(path.with_stem(f"{path.stem}node"))
    run = apart("out", "--ray", cluster[0], env=cluster[1])
    assert (run.returncode, run.stdout) == (0, cli(*COMMAND, "plain").out), run.stderr
    assert "a Ray worker is lost" in run.stderr and len(run.stderr.splitlines()) == 5, run.stderr


@needs_ray
def test_an_unreachable_address_and_numbered_cards_are_refused(cli, photos):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = cli(*COMMAND, "out", "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert run.status == 2 and "no Ray cluster answers" in run.err
    run = cli(*COMMAND, "out", "--ray", "--device", "0,1")
    assert run.status == 2 and "CUDA_VISIBLE_DEVICES" in run.err


def test_without_ray_it_says_what_to_install(cli, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    run = cli(*COMMAND, "out", "--ray")
    assert run.status == 2 and "ray==2.61.*" in run.err


def test_a_worker_for_each_card_or_group_of_cores():
    sizes = {"a": {"CPU": 9}, "b": {"CPU": 4, "GPU": 2}, "head": {}, "dead": {"CPU": 4, "GPU": 1}}
    nodes = [{"NodeID": name, "Resources": size, "Alive": name != "dead"} for name, size in sizes.items()]
    assert worker_slots(nodes, Settings()) == [WorkerSlot("b", 2, 1)] * 2
    assert worker_slots(nodes, Settings(device="cpu")) == [WorkerSlot("a", 3, 0)] * 3 + [WorkerSlot("b", 4, 0)]
    with pytest.raises(DeviceError, match="has no GPU"):
        worker_slots(nodes[:1], Settings(device="cuda"))


def test_a_provider_decides_whether_workers_get_gpus():
    nodes = [{"NodeID": "a", "Resources": {"CPU": 4, "GPU": 1}, "Alive": True}]
    assert worker_slots(nodes, Settings(provider="tensorrt")) == [WorkerSlot("a", 4, 1)]
    (slot,) = worker_slots(nodes, Settings(provider="openvino"))
    assert (slot.gpus, slot.device(Settings(provider="openvino")), slot.device(Settings())) == (0, "auto", "cpu")
    del nodes[0]["Resources"]["GPU"]
    with pytest.raises(DeviceError, match="--provider tensorrt: the Ray cluster has no GPU"):
        worker_slots(nodes, Settings(provider="tensorrt"))
