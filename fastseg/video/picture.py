"""Frames that the preprocessing kernel cannot read, such as HDR ones, as a player shows them."""

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorTrc, VideoReformatter

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
TONE_MAP = "intent=perceptual:out_transfer=bt709:out_primaries=bt709"


class Display:
    """One for each stream, because setting up a conversion costs more than running it."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._tone_map: tuple[tuple[object, ...], Graph] | None = None

    def rgb(self, frame: av.VideoFrame) -> np.ndarray:
        standard = self._tone_mapped(frame) if frame.color_trc in HDR else frame
        pixels = self._reformatter.reformat(standard, format="rgb24").to_ndarray()
        transposed, across, down = orientation(frame)
        return np.ascontiguousarray((pixels.swapaxes(0, 1) if transposed else pixels)[::down, ::across])

    def _tone_mapped(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Only the filter can compress highlights; the reformatter clips them."""
        kind = (frame.width, frame.height, frame.format.name)
        if self._tone_map is None or self._tone_map[0] != kind:
            graph = Graph()
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
            )
            graph.link_nodes(
                source, graph.add("scale", TONE_MAP), graph.add("format", "rgb24"), graph.add("buffersink")
            )
            graph.configure()
            self._tone_map = kind, graph
        self._tone_map[1].vpush(frame)
        return self._tone_map[1].vpull()


def orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether rows and columns swap, and then the direction of each. `frame.rotation` misses mirrors."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return transposed, -1 if across < 0 else 1, -1 if down < 0 else 1
