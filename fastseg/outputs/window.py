"""The newest overlay of each input, on the screen."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from fastseg.errors import OutputError, one_line
from fastseg.outputs.classes import Classes, present
from fastseg.video.result import Result

LEGEND_WIDTH, LINE, MARGIN = 220, 24, 10
MIN_HEIGHT, SHARE_OF_SCREEN = 360, 0.85
PAPER, INK = (24, 26, 30), (235, 235, 235)
RATE_SECONDS = 2.0  # over which the frame rate is taken
HEADLESS_DRIVERS = ("offscreen", "dummy")


class Window:
    """Any one thread may call `offer` and `retire`. The rest is for the main thread, as macOS demands."""

    def __init__(self) -> None:
        """Checks for the library and a display. The window opens with its first `refresh`."""
        self._pygame = pygame = _pygame_with_display()
        self._font = pygame.font.Font(None, LINE - 2)
        self._screen: Any = None
        self._newest: dict[int, tuple[Result, str]] = {}
        self._retired: set[int] = set()
        self._offered = 0
        self._counts: deque[tuple[float, int]] = deque()
        self._tiles: dict[Result, tuple[Any, dict[int, int]]] = {}  # each one's picture and areas
        self._cells = -1  # that the window was sized for

    @property
    def visible(self) -> bool:
        return self._pygame.display.get_driver() not in HEADLESS_DRIVERS

    def offer(self, result: Result, caption: str) -> None:
        """Costs nothing: a result that a newer one replaces before the next `refresh` is never painted."""
        going_on = {index: shown for index, shown in self._newest.items() if index not in self._retired}
        self._newest = going_on | {result.source_index: (result, caption)}
        self._retired.clear()
        self._offered += 1

    def retire(self, source_index: int) -> None:
        """The input has ended, and makes room when the next result comes."""
        self._retired.add(source_index)

    def refresh(self, classes: Classes) -> bool:
        """False once the user has closed the window or pressed q."""
        pygame = self._pygame
        try:
            self._draw(dict(shown for _, shown in sorted(self._newest.items())), classes)
            return not any(
                event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_q)
                for event in pygame.event.get()
            )
        except pygame.error as error:
            raise OutputError(f"cannot show the window: {one_line(error)}") from error

    def close(self) -> None:
        self._pygame.quit()

    def _draw(self, captions: dict[Result, str], classes: Classes) -> None:
        results = list(captions)
        self._tiles = {result: self._tiles.get(result) or self._tile(result) for result in results}
        columns = math.ceil(math.sqrt(len(results))) or 1
        rows = math.ceil(len(results) / columns) or 1
        if len(results) > self._cells:
            self._cells = columns * rows if results else 0
            width, height = self._tiles[results[0]][0].get_size() if results else (640, MIN_HEIGHT)
            self._open(columns * width, rows * height)
        self._screen.fill(PAPER)
        width = max(self._screen.get_width() - LEGEND_WIDTH, columns) // columns
        height = self._screen.get_height() // rows
        for place, result in enumerate(results):
            picture = self._tiles[result][0]
            cell = self._pygame.Rect(place % columns * width, place // columns * height, width, height)
            fitted = picture.get_rect().fit(cell)
            self._screen.blit(self._pygame.transform.smoothscale(picture, fitted.size), fitted)
            self._screen.set_clip(fitted)
            self._write(f" {captions[result]} ", *fitted.topleft)
            self._screen.set_clip(None)
        self._draw_legend(results, classes, columns * width + MARGIN)
        self._pygame.display.flip()

    def _tile(self, result: Result) -> tuple[Any, dict[int, int]]:
        pixels = result.overlay() if result.mask.ndim > 1 else result.frame
        picture = self._pygame.image.frombytes(pixels.tobytes(), pixels.shape[1::-1], "RGB")
        return picture, present(result.mask)

    def _open(self, width: int, height: int) -> None:
        display = self._pygame.display
        room_across, room_down = (SHARE_OF_SCREEN * side for side in display.get_desktop_sizes()[0])
        scale = min(max(1, MIN_HEIGHT / height), (room_across - LEGEND_WIDTH) / width, room_down / height)
        size = round(scale * width) + LEGEND_WIDTH, max(round(scale * height), MIN_HEIGHT)
        self._screen = display.set_mode(size, self._pygame.RESIZABLE)
        display.set_caption("fastseg (q quits)")

    def _draw_legend(self, results: Sequence[Result], classes: Classes, left: int) -> None:
        """The classes in view. If they do not all fit, the largest."""
        self._write(f"{self._rate():.1f} frames/s" if results else "waiting for a frame", left, MARGIN)
        areas: dict[int, int] = {}
        for _, areas_of_tile in self._tiles.values():
            areas |= {index: areas.get(index, 0) + area for index, area in areas_of_tile.items()}
        tops = range(2 * MARGIN + LINE, self._screen.get_height() - LINE, LINE)
        largest = sorted(areas, key=areas.__getitem__, reverse=True)[: len(tops)]
        for index, top in zip(sorted(largest), tops, strict=False):
            palette = results[0].palette
            self._screen.fill(palette[index % len(palette)], (left, top, LINE - 8, LINE - 8))
            self._pygame.draw.rect(self._screen, INK, (left, top, LINE - 8, LINE - 8), width=1)
            self._write(classes.name(index, results[0].mask), left + LINE, top)

    def _rate(self) -> float:
        now, offered = time.perf_counter(), self._offered
        self._counts.append((now, offered))
        while now - self._counts[0][0] > RATE_SECONDS:
            self._counts.popleft()
        then, before = self._counts[0]
        return (offered - before) / (now - then) if now > then else 0.0

    def _write(self, text: str, left: int, top: int) -> None:
        printable = "".join(letter if letter.isprintable() else "?" for letter in text)
        self._screen.blit(self._font.render(printable, True, INK, PAPER), (left, top))


def _pygame_with_display() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_VIDEO_CENTERED", "1")  # or the window grows over the screen's edge
    try:
        import pygame
    except ImportError as error:
        raise OutputError(f"--show needs pygame-ce, of the `show` extra: {one_line(error)}") from error
    try:
        pygame.display.init()
    except pygame.error as error:
        raise OutputError(f"--show needs a display: {one_line(error)}") from error
    # Without a display, SDL quietly draws into memory.
    if pygame.display.get_driver() in HEADLESS_DRIVERS and "SDL_VIDEODRIVER" not in os.environ:
        pygame.quit()
        raise OutputError("--show needs a display, and there is none")
    pygame.font.init()
    return pygame
