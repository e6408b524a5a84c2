from typing import ClassVar, overload

class Type:
    __members__: ClassVar[dict[str, Type]]

class Image:
    def __init__(
        self, data: int, type: Type, batch: int, height: int, width: int, channels: int, pitch: int, /
    ) -> None: ...

class Taps:
    def __init__(self, starts: int, weights: int, size: int, count: int, /) -> None: ...

class Deconv:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, weights: int, bias: int, pitch: int, /, *strides_taps_and_padding: int) -> None: ...

class PreprocessJob:
    def __init__(
        self,
        frame: Image,
        out: Image,
        rows: Taps,
        columns: Taps,
        gain: int,
        offset: int,
        swap_red_and_blue: bool,
        overflow: int,
        /,
    ) -> None: ...

class MaskJob:
    def __init__(
        self,
        scores: Image,
        mask: Image,
        rows: Taps,
        columns: Taps,
        deconv: Deconv,
        classes: int,
        per_class: bool,
        threshold: float,
        /,
    ) -> None: ...

class OverlayJob:
    def __init__(
        self, frame: Image, mask: Image, out: Image, palette: int, colours: int, opacity: int, /
    ) -> None: ...

def run_on_cpu(job: PreprocessJob | MaskJob | OverlayJob, threads: int, /) -> None: ...
def run_on_gpu(job: PreprocessJob | MaskJob | OverlayJob, device: int, stream: int, /) -> None: ...
def gpu_problem(device: int, /) -> str: ...
