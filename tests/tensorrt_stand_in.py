"""TensorRT without a card: TensorRT for RTX parses and builds, and ONNX Runtime runs the same ONNX."""

import ctypes
import math

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as rtx


class StandIn:
    """Takes the place of the module `tensorrt`. Its engines are ONNX models."""

    __version__ = "11.0.0"
    ILogger, BuilderFlag = rtx.ILogger, rtx.BuilderFlag
    NetworkDefinitionCreationFlag = rtx.NetworkDefinitionCreationFlag
    ExecutionContextAllocationStrategy = rtx.ExecutionContextAllocationStrategy

    def __init__(self):
        self.really_builds = False  # which takes seconds
        self.built, self.contexts = [], []
        self.last_parsed = None

    def Builder(self, logger):
        return Builder(self, rtx.Builder(logger))

    def OnnxParser(self, network, logger):
        return Parser(self, rtx.OnnxParser(network, logger))

    def Runtime(self, logger):
        return Runtime(self)


class Wrapper:
    def __init__(self, library, real):
        self.library, self.real = library, real

    def __getattr__(self, name):
        return getattr(self.real, name)


class Parser(Wrapper):
    def parse_from_file(self, path):
        self.library.last_parsed = onnx.load(path)
        return self.real.parse_from_file(path)


class Builder(Wrapper):
    def create_builder_config(self):
        config = self.real.create_builder_config()
        config.set_flag(rtx.BuilderFlag.TF32)  # TensorRT's default
        config.num_compute_capabilities = 1
        config.set_compute_capability(rtx.ComputeCapability.SM89, 0)
        return config

    def build_serialized_network(self, network, config):
        assert network.get_flag(rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        assert not config.get_flag(rtx.BuilderFlag.TF32)
        if self.library.really_builds and self.real.build_serialized_network(network, config) is None:
            return None
        self.library.built.append(self.library.last_parsed)
        return memoryview(self.library.last_parsed.SerializeToString())


class Runtime:
    def __init__(self, library):
        self.library = library

    def deserialize_cuda_engine(self, serialised):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            return Engine(self.library, onnxruntime.InferenceSession(serialised, options))
        except Exception:
            return None


class Engine:
    def __init__(self, library, session):
        self.library, self.session = library, session
        self.ports = [*session.get_inputs(), *session.get_outputs()]
        self.num_io_tensors = len(self.ports)
        self.device_memory_size_v2 = 1000 + 24 * len(library.contexts)

    def get_tensor_name(self, index):
        return self.ports[index].name

    def create_execution_context(self, strategy):
        assert strategy == rtx.ExecutionContextAllocationStrategy.USER_MANAGED
        self.library.contexts.append(Context(self))
        return self.library.contexts[-1]


class Context:
    def __init__(self, engine):
        self.engine, self.addresses, self.workspace, self.streams = engine, {}, None, []

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 64 == 0  # all that torch promises on a CPU

    def set_device_memory(self, address, size):
        self.workspace = address, size

    def execute_async_v3(self, stream):
        self.streams.append(stream)
        if self.workspace is None or self.workspace[1] < self.engine.device_memory_size_v2:
            return False
        ctypes.memset(self.workspace[0], 255, self.engine.device_memory_size_v2)
        session = self.engine.session
        results = session.run(None, {port.name: self.array(port) for port in session.get_inputs()})
        for port, result in zip(session.get_outputs(), results, strict=True):
            self.array(port)[...] = result
        return True

    def array(self, port):
        dtype = np.dtype({"tensor(float)": "f4", "tensor(float16)": "f2"}[port.type])
        memory = (ctypes.c_char * (math.prod(port.shape) * dtype.itemsize)).from_address(
            self.addresses[port.name]
        )
        return np.frombuffer(memory, dtype).reshape(port.shape)
