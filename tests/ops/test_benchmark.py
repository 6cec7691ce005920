import importlib
from pathlib import Path
from types import SimpleNamespace


def test_the_precision_recall_section_runs(on_gpu, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    section = importlib.import_module("gpu_counts")
    monkeypatch.setattr(section, "BATCHES", (1,))
    section.precision_recall(on_gpu.gpu, SimpleNamespace(rounds=1))
    out = capsys.readouterr().out
    assert "832 x 320" in out and out.count("us an update") == 3
