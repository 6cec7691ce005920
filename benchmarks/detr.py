"""The default model's graph beside the transformers export of the same weights, at 800 x 1066.

Run it in the peers' environment, which needs torch, transformers and timm: python benchmarks/detr.py [EXPORT.onnx]
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import interleaved, ratio

from detpost.core.ort import onnxruntime
from detpost.model.detr.download import default_model_path


def export(path):
    import torch
    import transformers

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            name = "facebook/detr-resnet-50"
            self.model = transformers.DetrForObjectDetection.from_pretrained(name, attn_implementation="eager")

        def forward(self, pixels):
            outputs = self.model(pixel_values=pixels)
            return outputs.logits, outputs.pred_boxes

    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    example = (torch.zeros(1, 3, 224, 256),)
    torch.onnx.export(
        Outputs().eval(), example, path, dynamo=False, opset_version=17, input_names=[*axes], dynamic_axes=axes
    )


def main(theirs):
    if not theirs.exists():
        export(theirs)
    paths = {"detpost": default_model_path(), "transformers": theirs}
    feeds = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 800, 1066), np.float32)}

    def load(name):
        options = onnxruntime().SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or one would slow the other
        return onnxruntime().InferenceSession(paths[name], options, providers=["CPUExecutionProvider"])

    sessions = {name: load(name) for name in paths}
    ours, reference = (session.run(None, feeds)[0] for session in sessions.values())
    print(f"the logits differ by at most {np.abs(ours - reference).max():.1e}")
    for title, rounds, work in (("run", 9, lambda name: sessions[name].run(None, feeds)), ("load", 3, load)):
        seconds = interleaved({name: lambda name=name, work=work: work(name) for name in paths}, rounds)
        times = ", ".join(f"{name} {statistics.median(spent):.2f} s" for name, spent in seconds.items())
        print(f"{title}: {times}: {ratio(seconds['transformers'], seconds['detpost'])}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "export.onnx"))
