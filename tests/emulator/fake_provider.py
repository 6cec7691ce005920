"""A CPU session with the habits of ONNX Runtime's CUDA provider that detpost has to allow for."""

from types import SimpleNamespace

from detpost.core.ort import onnxruntime

CPU_ONLY = {"ConvInteger", "DynamicQuantizeLinear", "LpPool"}


class FakeCudaSession:
    """It binds the emulator's "device" addresses, and leaves the thread on its own GPU."""

    def __init__(self, cupy, path, options, plan, stream_ptr):
        self._cupy, self._gpu, self._stream = cupy, plan.device.gpu, cupy.streams.get(stream_ptr)
        assert self._stream is None or self._stream.device == plan.device.gpu
        cupy.cuda.runtime.setDevice(plan.device.gpu)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self._real = onnxruntime().InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __del__(self):
        self._cupy.cuda.runtime.setDevice(self._gpu)

    def get_provider_graph_assignment_info(self):
        return [
            SimpleNamespace(
                ep_name="CPUExecutionProvider" if node.op_type in CPU_ONLY else "CUDAExecutionProvider",
                get_nodes=lambda node=node: [node],
            )
            for part in self._real.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]

    def run(self, names, feeds):
        self._cupy.cuda.runtime.setDevice(self._gpu)
        return self._real.run(names, feeds)

    def run_with_iobinding(self, binding):
        """Takes no run options: the one that skips the closing wait leaks pinned memory."""
        self._cupy.cuda.runtime.setDevice(self._gpu)
        self._cupy.count("inference")
        self._real.run_with_iobinding(binding)

    def io_binding(self):
        real = self._real.io_binding()

        def on_device_0(bind):
            return lambda name, kind, device=0, *rest: bind(name, kind, 0, *rest)

        real.bind_input, real.bind_output = on_device_0(real.bind_input), on_device_0(real.bind_output)
        return real
