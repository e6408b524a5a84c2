"""fastseg beside its peers, on the same work. This module imports nothing, so that help is instant."""

PEERS = ("eager", "torch.compile", "onnxruntime", "openvino", "tensorrt")
