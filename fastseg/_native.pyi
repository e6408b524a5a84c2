from typing import ClassVar, TypeAlias, overload

class Type:
    __members__: ClassVar[dict[str, Type]]

class Operation:
    __members__: ClassVar[dict[str, Operation]]

class Sampling:
    __members__: ClassVar[dict[str, Sampling]]

class Step:
    def __init__(
        self, operation: Operation, operand: Image, one_channel: bool, sampling: Sampling, /, *place: float
    ) -> None: ...

class Image:
    @overload
    def __init__(self) -> None: ...
    @overload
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

class Yuv:
    def __init__(self, *fields: int) -> None: ...

class RgbJob:
    def __init__(self, samples: Image, out: Image, yuv: Yuv, /) -> None: ...

class Paired:
    def __init__(self, *stride_top_and_left: int) -> None: ...

class PreprocessJob:
    def __init__(
        self,
        frame: Image,
        out: Image,
        yuv: Yuv,
        paired: Paired,
        rows: Taps,
        columns: Taps,
        gain: int,
        offset: int,
        swap_red_and_blue: bool,
        overflow: int,
        in_rows: bool,
        /,
    ) -> None: ...

class MaskJob:
    run: ClassVar[int]
    cpu_run: ClassVar[int]
    most_cpu_taps: ClassVar[int]
    most_taps: ClassVar[int]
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
        in_runs: bool,
        for_cpu: bool,
        /,
    ) -> None: ...

class OverlayJob:
    def __init__(
        self, frame: Image, mask: Image, out: Image, palette: int, colours: int, opacity: int, /
    ) -> None: ...

class Output:
    def __init__(self, image: Image, written: int, padded: bool, overflow: int, /) -> None: ...

class Result:
    most_steps: ClassVar[int]
    def __init__(self, out: Output, steps: list[Step], /) -> None: ...

class ViewJob:
    def __init__(self, read: Step, out: Result, /) -> None: ...

class DenseJob:
    def __init__(self, source: Image, weights: Image, out: Result, /) -> None: ...

class ChannelsJob:
    def __init__(self, source: Image, out: Output, /) -> None: ...

class WindowJob:
    def __init__(
        self,
        source: Image,
        rows: Taps,
        columns: Taps,
        dilation_y: int,
        dilation_x: int,
        maximum: bool,
        shared: bool,
        out: Result,
        /,
    ) -> None: ...

class Window:
    def __init__(self, *sides_strides_and_padding: int) -> None: ...

class WinnersJob:
    def __init__(self, source: Image, window: Window, out: Output, /) -> None: ...

class UnpoolJob:
    def __init__(
        self, source: Image, winners: Image, window: Window, height: int, width: int, out: Output, /
    ) -> None: ...

class MomentsJob:
    def __init__(self, source: Image, slab: int, out: Output, /) -> None: ...

class StatisticsJob:
    def __init__(self, moments: MomentsJob, statistics: Image, groups: int, eps: float, /) -> None: ...

class GroupNormJob:
    def __init__(self, source: Image, statistics: Image, out: Result, /) -> None: ...

class Across:
    __members__: ClassVar[dict[str, Across]]

class AcrossJob:
    most_channels_on_cpu: ClassVar[int]
    def __init__(self, source: Image, kind: Across, eps: float, out: Result, /) -> None: ...

class Layer:
    def __init__(
        self,
        from_input: bool,
        source: Image,
        out: Image,
        stride_y: int,
        stride_x: int,
        first_tap: int,
        taps: int,
        maximum: bool,
        bias: float,
        steps: list[Step],
        /,
    ) -> None: ...

class PyramidJob:
    most_layers: ClassVar[int]
    most_steps: ClassVar[int]
    most_taps: ClassVar[int]
    most_values: ClassVar[int]
    def __init__(
        self,
        source: Image,
        out: Image,
        scratch: int,
        value_count: int,
        taps: int,
        tap_count: int,
        layers: list[Layer],
        overflow: int,
        /,
    ) -> None: ...

class Boxes:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, data: int, /, *sides_strides_box_and_steps: tuple[int, ...]) -> None: ...

class Term:
    def __init__(self, *fields: int) -> None: ...

class Tile:
    def __init__(self, *fields: int) -> None: ...

class Pool:
    def __init__(self, *fields: int) -> None: ...

class Shared:
    def __init__(self, *fields: int) -> None: ...

class Finish:
    most_steps: ClassVar[int]
    def __init__(
        self,
        bias: int,
        height: int,
        width: int,
        skip: bool,
        relu_first: bool,
        in_registers: bool,
        by_tma: bool,
        pool: Pool,
        out: Image,
        row_stride: int,
        image_stride: int,
        cells: Image,
        cell_scale: float,
        overflow: int,
        per_scale: float,
        skip_scale: float,
        operand_scales: list[float],
        steps: list[Step],
        /,
    ) -> None: ...

class ConvJob:
    def __init__(
        self,
        terms: list[Term],
        tile: Tile,
        shared: Shared,
        finish: Finish,
        settled: bool,
        inputs: list[Boxes],
        weights: Boxes,
        out: Boxes,
        skip: Boxes,
        thread_blocks: int,
        /,
    ) -> None: ...
    def __bytes__(self) -> bytes: ...

_Job: TypeAlias = (
    PreprocessJob | MaskJob | OverlayJob | PyramidJob | RgbJob | ViewJob | DenseJob | ChannelsJob | WindowJob
    | WinnersJob | UnpoolJob | StatisticsJob | GroupNormJob | AcrossJob
)  # fmt: skip

def run_on_cpu(job: _Job, threads: int, /) -> None: ...
def limit_vectors(bits: int, /) -> None: ...
def run_on_gpu(job: _Job, device: int, stream: int, dependent: bool, /) -> None: ...
def convolve_on_hopper(job: ConvJob, device: int, stream: int, /) -> None: ...
def gpu_problem(device: int, /) -> str: ...

class cpu:  # a submodule
    class Method:
        __members__: ClassVar[dict[str, cpu.Method]]

    class Slide:
        def __init__(self, taps: int, stride: int, padding: int, dilation: int, /) -> None: ...

    class Term:
        def __init__(
            self, x: Image, down: cpu.Slide, across: cpu.Slide, depth: int, group_step: int, /
        ) -> None: ...

    class Filters:
        def __init__(self, weights: int, bias: int, groups: int, channels: int, /) -> None: ...

    class Axis:
        def __init__(self, size: int, pool: cpu.Slide, phases: int, padding: int, patch: int, /) -> None: ...

    class Result:
        def __init__(
            self, out: Image, row_stride: int, image_stride: int, skip: Image, low: float, high: float, /
        ) -> None: ...

    class Share:
        def __init__(self, patches: int, panels: int, slab: int, /) -> None: ...

    class Job:
        def __init__(
            self,
            method: cpu.Method,
            fold: int,
            term: cpu.Term,
            shortcut: cpu.Term | None,
            filters: cpu.Filters,
            rows: cpu.Axis,
            columns: cpu.Axis,
            result: cpu.Result,
            steps: list[Step],
            share: cpu.Share,
            /,
        ) -> None: ...
        def __bytes__(self) -> bytes: ...

    class Kernels:
        name: str
        lanes: int
        panel: int
        def scratch_bytes(self, job: cpu.Job, /) -> int: ...
        def convolve(self, job: cpu.Job, threads: int, /) -> None: ...

    @staticmethod
    def supported_kernels() -> list[cpu.Kernels]: ...
