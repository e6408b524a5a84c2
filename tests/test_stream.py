"""`stream`: the right mask for the right frame, from one source or many, and nothing left running."""

import asyncio
import contextlib
import itertools
import pickle
import queue
import subprocess
import sys
import threading
import time
import weakref

import av
import numpy as np
import pytest
import torch
from cameras import number_of, numbered, wait_until
from PIL import Image
from support import Net, bright, compiled, picture, tiny_fcn
from torch import nn
from videos import read_video, write_video

import fastseg
from fastseg import InputError, Preprocess
from fastseg.video import pipeline
from fastseg.video.frame import Frame
from fastseg.video.segmenter import Segmenter


@pytest.fixture(scope="module")
def fast():
    return fastseg.compile(bright())


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    wait_until(
        lambda: not [t for t in set(threading.enumerate()) - before if t.name.startswith("fastseg")], 5
    )


@pytest.fixture
def batches(monkeypatch):
    sizes, start = [], Segmenter.start
    monkeypatch.setattr(
        Segmenter, "start", lambda self, *args: (sizes.append(len(args[1])), start(self, *args))[1]
    )
    return sizes


class Hand:
    """A source that gives a frame when the test says so."""

    def __init__(self, size=(8, 32)):
        self._queue, self.size = queue.Queue(), size

    def __iter__(self):
        while (number := self._queue.get()) is not None:
            yield numbered(number, *self.size)
            self._queue.task_done()

    def give(self, *numbers):
        """Returns once the stream has taken them all in."""
        for number in numbers:
            self._queue.put(number)
        self._queue.join()

    def end(self):
        self._queue.put(None)


def clip(path, numbers, **options):
    return write_video(path, [numbered(number) for number in numbers], **options)


def test_each_frame_gets_its_own_mask_and_time(tmp_path):
    fast, frames = fastseg.compile(tiny_fcn()), [picture(32, 48, seed=seed) for seed in range(4)]
    path, before = write_video(tmp_path / "my clip: 1.MP4", frames, [0, 33, 200, 233]), time.time()
    results = list(fast.stream(path))
    assert [r.index for r in results] == [0, 1, 2, 3]
    assert [r.timestamp for r in results] == pytest.approx([0, 0.033, 0.2, 0.233])
    for result, (_, frame) in zip(results, read_video(path), strict=True):
        np.testing.assert_allclose(result.frame, frame, atol=3)
        np.testing.assert_array_equal(result.mask, fast.segment(result.frame))
        np.testing.assert_array_equal(result.overlay(), fastseg.overlay(result.frame, result.mask))
        assert (result.source, result.dropped, result.path) == (str(path), 0, None)
        assert 0 < result.latency <= time.time() - result.wall_time and before <= result.wall_time


def test_a_file_loses_no_frame_and_results_stay_valid(fast, tmp_path):
    results = list(fast.stream(clip(tmp_path / "a.mp4", range(60))))
    assert [(r.index, number_of(r.mask), number_of(r.frame)) for r in results] == [
        (i, i, i) for i in range(60)
    ]


def test_the_frame_is_made_only_when_asked_for_and_survives_pickling(fast, tmp_path, monkeypatch):
    made, rgb = [], Frame.rgb
    monkeypatch.setattr(Frame, "rgb", lambda self: (made.append(1), rgb(self))[1])
    first, second = fast.stream(clip(tmp_path / "a.mp4", [5, 6]))
    assert not made
    assert first.frame is first.frame and made == [1]
    assert number_of(pickle.loads(pickle.dumps(second)).overlay(0)) == 6


@pytest.mark.parametrize("kind", ["reused", "bgr", "tensor", "PIL", "uint16", "one array", "list"])
def test_iterables(kind):
    fast, images = fastseg.compile(tiny_fcn()), [picture(8, 10, seed=seed) for seed in range(9)]

    def reused(buffer=np.empty_like(images[0])):  # noqa: B008
        for image in images:
            buffer[:] = image
            yield buffer

    source = {
        "reused": reused(),
        "bgr": (image[..., ::-1] for image in images),
        "tensor": map(torch.from_numpy, images),
        "PIL": map(Image.fromarray, images),
        "uint16": (257 * image.astype(np.uint16) for image in images),
        "one array": np.stack(images),
        "list": images,
    }[kind]
    for result, image in zip(
        list(fast.stream(source, order="bgr" if kind == "bgr" else "rgb")), images, strict=True
    ):
        np.testing.assert_array_equal(result.frame, image)
        np.testing.assert_array_equal(result.mask, fast.segment(image))


def test_masks_as_tensors_and_for_each_label(fast):
    (result,) = fast.stream([numbered(3)], on_device=True, threshold=0.5)
    assert result.mask.device == fast.device and result.mask.shape == (2, 64, 128)
    assert number_of(result.mask[1].cpu()) == 3 and result.overlay().shape == (64, 128, 3)


def test_a_grey_model_gets_grey_and_the_frame_keeps_its_colours(tmp_path):
    fast = fastseg.compile(nn.Conv2d(1, 4, 3, padding=1), preprocess=Preprocess(mean=0.5, std=0.1))
    Image.fromarray(picture(16, 16)).save(tmp_path / "a.png")
    for result in fast.stream([write_video(tmp_path / "a.mp4", [picture(16, 16)]), tmp_path / "a.png"]):
        assert (result.frame[..., 0] != result.frame[..., 2]).any()
        np.testing.assert_array_equal(result.mask, fast.segment(Image.fromarray(result.frame)))


def test_a_result_does_not_wait_for_the_next_frame_and_the_size_may_change(fast):
    hand = Hand()
    with fast.stream(hand) as results:
        for number, hand.size in enumerate([(8, 32), (8, 32), (12, 48), (8, 32)]):
            hand.give(number)
            mask = next(results).mask
            assert (number_of(mask), mask.shape) == (number, hand.size)
        hand.end()


def test_the_newest_frame_wins_and_drops_are_counted(fast):
    hand = Hand()
    with fast.stream(hand, drop=True) as results:
        for numbers, dropped in [(range(5), 4), ([5], 4), (range(6, 30), 27)]:
            hand.give(*numbers)
            result = next(results)
            assert (result.index, number_of(result.mask), result.dropped) == (
                numbers[-1],
                numbers[-1],
                dropped,
            )
        assert results.status == [("frames", "running", None, 3, 27, 0)]
        hand.end()


def test_a_result_that_the_consumer_kept_waiting_gives_way_to_a_newer_frame(fast, batches):
    hands = [Hand(), Hand()]
    with fast.stream(hands, drop=True) as results:
        for hand in hands:
            hand.give(0)
        first = next(results)
        assert batches == [2]
        time.sleep(0.1)
        hands[1 - first.source_index].give(1)
        second = next(results)
        assert (second.source_index, second.index, second.dropped) == (1 - first.source_index, 1, 1)
        for hand in hands:
            hand.end()


def test_a_slow_consumer_gets_each_source_in_turn_and_no_wasted_batch(fast, batches):
    hands, order = [Hand() for _ in range(4)], []
    with fast.stream(hands, drop=True) as results:
        for number in range(9):
            for hand in hands:
                hand.give(number)
            result = next(results)
            assert result.index == number
            order.append(result.source_index)
            time.sleep(0.15)
        for hand in hands:
            hand.end()
    assert order == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert batches == [4] + [1] * 8


def test_ready_frames_are_batched_by_size_without_waiting_for_the_rest(fast, batches):
    hands = [Hand(), Hand(), Hand((12, 48)), Hand(), Hand(), Hand()]
    with fast.stream(hands) as results:
        hands[0].end()
        for i in (1, 2, 3, 4):
            hands[i].give(i)
        got = [(r.source_index, number_of(r.mask)) for r in itertools.islice(results, 4)]
        assert sorted(got) == [(i, i) for i in (1, 2, 3, 4)]
        assert sorted(batches) == [1, 1, 2]
        assert [status.state for status in results.status] == ["ended"] + ["running"] * 5
        for hand in hands:
            hand.end()


def test_a_new_size_is_built_without_holding_up_the_running_sources(fast, monkeypatch):
    hands, go, build = [Hand(), Hand((16, 32))], threading.Event(), Segmenter.build
    with fast.stream(hands) as results:
        hands[0].give(0)
        assert next(results).index == 0
        monkeypatch.setattr(Segmenter, "build", lambda *args: go.wait(20) and build(*args))
        hands[1].give(7), hands[0].give(1, 2)
        assert [number_of(next(results).mask) for _ in range(2)] == [1, 2]
        go.set()
        assert number_of(next(results).mask) == 7
        for hand in hands:
            hand.end()


def test_a_model_for_one_image_at_a_time_serves_several_sources(batches):
    fast = fastseg.compile(Net(lambda net, x: net.a(x.view(1, 3, 8, 32)), a=bright()))
    results = list(fast.stream([[numbered(i, 8, 32)] for i in range(3)]))
    assert sorted(number_of(r.mask) for r in results) == [0, 1, 2] and batches == [1, 1, 1]


def test_many_files_are_read_a_few_at_a_time_and_a_broken_one_is_raised_last(fast, tmp_path, caplog):
    paths = [clip(tmp_path / f"{i}.mp4", range(10 * i, 10 * i + 7)) for i in range(9)]
    paths[1].write_text("not a video")
    got, stream = [], fast.stream(paths)
    with pytest.raises(InputError, match=r"1\.mp4"):
        for result in stream:
            got.append((result.source_index, result.index, number_of(result.mask)))
            assert sum(status.state == "running" for status in stream.status) <= pipeline.FILES_AT_ONCE
    assert sorted(got) == [(i, j, 10 * i + j) for i in range(9) for j in range(7) if i != 1]
    assert [status.state for status in stream.status] == ["ended", "failed"] + ["ended"] * 7
    assert "1.mp4" in caplog.text


@pytest.mark.parametrize("drop", [False, True])
def test_a_broken_image_costs_a_folder_only_itself(drop, fast, tmp_path):
    for i in range(3):
        Image.fromarray(numbered(i)).save(tmp_path / f"{i}.png")
    (tmp_path / "3.png").write_text("not an image")
    Image.fromarray(numbered(4)).save(tmp_path / "4.png")
    fast.prepare(numbered(0))
    got = []
    with pytest.raises(InputError, match=r"3\.png") if not drop else contextlib.suppress(InputError):
        got.extend((r.index, r.path) for r in fast.stream(tmp_path, drop=drop))
    assert got[-1] == (4, str(tmp_path / "4.png")) and (drop or len(got) == 4)


def test_max_fps(fast, tmp_path):
    path = clip(tmp_path / "a.mp4", range(30), times=[round(1000 * i / 30) for i in range(30)])
    assert [(r.index, r.dropped) for r in fast.stream(path, max_fps=10)] == [
        (3 * i, 2 * i) for i in range(10)
    ]
    assert len(list(fast.stream(path, max_fps=30))) == 30


def test_a_file_that_drops_plays_at_its_own_speed(fast, tmp_path):
    with fast.stream(clip(tmp_path / "a.mp4", range(3), times=[0, 60_000, 120_000]), drop=True) as results:
        assert next(results).index == 0


@pytest.mark.parametrize("ending", ["break", "exception", "with", "interrupt", "another thread"])
def test_every_ending_stops_the_threads_and_frees_the_source(ending, fast, monkeypatch):
    freed = threading.Event()

    def camera():
        try:
            yield from map(numbered, itertools.count())
        finally:
            freed.set()

    if ending == "break":
        for _ in fast.stream(camera()):
            break
    elif ending == "exception":
        with pytest.raises(ZeroDivisionError):
            for result in fast.stream(camera()):
                result.index / 0
    elif ending == "with":
        with fast.stream(camera()) as results:
            next(results)
        assert list(results) == []
    elif ending == "interrupt":
        results = fast.stream(camera())
        next(results)
        monkeypatch.setattr(Segmenter, "start", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            list(results)
    else:
        results = fast.stream(camera())
        closer = threading.Timer(0.05, results.close)
        next(results), closer.start()
        for _ in results:
            pass
        closer.join()
    assert freed.is_set()
    assert not [thread for thread in threading.enumerate() if thread.name == "fastseg source"]


def test_nothing_of_a_frame_outlives_its_result(fast):
    masks = [weakref.ref(result._frame) for result in fast.stream(map(numbered, range(200)))]
    assert not any(mask() for mask in masks)


def test_an_iterables_own_error_comes_after_its_frames(fast):
    def failing():
        yield from map(numbered, range(3))
        raise OSError("unplugged")

    got = []
    with pytest.raises(OSError, match="unplugged"):
        got.extend(result.index for result in fast.stream(failing()))
    assert got == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (1.5, {}, "not float"),
        (b"a.mp4", {}, "not bytes"),
        ([numbered(0)], {"max_fps": 0}, "max_fps"),
        ([numbered(0)], {"order": "gbr"}, "order"),
        ([numbered(0).astype(float)], {}, "uint8"),
        ([numbered(0)[..., :2]], {}, "2 channels"),
        (iter([numbered(0)[None]]), {}, "not a batch"),
        ([iter(())] * 1025, {}, "at most 1024"),
    ],
)
def test_bad_input(source, options, message, fast):
    with pytest.raises(InputError, match=message):
        list(fast.stream(source, **options))


def test_async_for_leaves_the_loop_free_and_a_time_out_loses_nothing(fast):
    hand = Hand()

    async def main():
        async with fast.stream(hand) as results:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.05)
            await asyncio.to_thread(hand.give, 4, 5, 6)
            hand.end()
            return [number_of(result.mask) async for result in results]

    assert asyncio.run(main()) == [4, 5, 6]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real streams run instead")
@pytest.mark.parametrize("on_device", [False, True])
def test_a_gpu_works_ahead_and_reruns_an_overflow_at_hand_over(on_device, gpu, monkeypatch, batches):
    class Stream:
        def __getattr__(self, _):
            return lambda *_: self

    empty, init = torch.empty, Segmenter.__init__
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **named: empty(*args, **named))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream())
    monkeypatch.setattr(
        Segmenter,
        "__init__",
        lambda self, *args: init(self, *args) or setattr(self, "_streams", [Stream()] * 3),
    )
    # In FP16 both classes of a white pixel are infinite, and the first would win.
    model = nn.Conv2d(3, 2, 1)
    model.weight.data, model.bias.data = (
        torch.tensor([1e2, 2e2]).view(2, 1, 1, 1).repeat(1, 3, 1, 1),
        torch.tensor([1.0, 0]),
    )
    hand, numbers = Hand((4, 16)), [0, 1, 2, 3]
    fast = compiled(model, gpu, "auto", Preprocess(mean=0, std=1, scale=1.0))
    with fast.stream(hand, on_device=on_device) as results:
        hand.give(*numbers)
        first = next(results)
        assert len(batches) == 3
        hand.end()
        assert [number_of(result.mask) for result in (first, *results)] == numbers


def test_a_file_that_works_ahead_does_not_starve_a_camera(fast, monkeypatch):
    monkeypatch.setattr(Segmenter, "batches_at_once", 3)
    hand, order = Hand(), []
    with fast.stream([hand, (numbered(i, 8, 32) for i in itertools.count())]) as results:
        results._pipeline.feeds[0].source.live = True
        for number in range(12):
            hand.give(number)
            order.append(next(results).source_index)
            time.sleep(0.05)
        hand.end()
    assert order[3:].count(0) >= 2


def test_frames_of_pyav_may_share_a_buffer(fast):
    def frames(buffer):
        for number in range(12):
            buffer[:] = numbered(number)
            yield av.VideoFrame.from_numpy_buffer(buffer, "rgb24")

    results = list(fast.stream(frames(numbered(0))))
    assert [(number_of(r.mask), number_of(r.frame)) for r in results] == [(i, i) for i in range(12)]


def test_image_files_keep_their_order_whatever_max_fps(fast, tmp_path):
    for i in range(12):
        Image.fromarray(numbered(i, 1500 if i % 3 == 0 else 8)).save(tmp_path / f"{i}.png")
    for source in (tmp_path, [tmp_path / f"{i}.png" for i in range(12)]):
        assert [number_of(result.mask) for result in fast.stream(source, max_fps=1)] == list(range(12))


def test_two_tasks_share_the_results(fast):
    async def main(results):
        async def take():
            return [result.index async for result in results]

        return await asyncio.gather(take(), take())

    first, second = asyncio.run(main(fast.stream(map(numbered, range(20)))))
    assert sorted(first + second) == list(range(20))


def test_python_exits_while_an_async_stream_waits():
    program = """
import asyncio, contextlib, threading, torch, fastseg
results = fastseg.compile(torch.nn.Conv2d(3, 2, 1)).stream(iter(threading.Event().wait, None))
with contextlib.suppress(TimeoutError):
    asyncio.run(asyncio.wait_for(anext(results), 0.1))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=100).returncode == 0
