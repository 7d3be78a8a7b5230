import functools
import itertools
import os
import shutil
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest

import tvmrun
from tests.deploy import media
from tests.interrupts import at_each_place, within_a_minute
from tests.models import assert_close, reference
from tvmrun.config import Config
from tvmrun.config.video import Video
from tvmrun.deploy.video.sources import open_source


def means(model, source, **video):
    config = Config(video=Video(**video))
    return tvmrun.stream(model, source, config=config, postprocess=lambda outputs, _: outputs[0][0] * 255)


def assert_right_frames(results, numbers):
    assert [result.frame for result in results] == list(numbers)
    np.testing.assert_allclose([r.value for r in results], [media.colour(n) for n in numbers], atol=6)


def lanes():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tvmrun-lane")]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_frame_comes_out_in_order_within_the_budget(colours, video, threads):
    pauses, busy, peak = iter(np.random.default_rng(0).uniform(0, 0.004, 40).tolist()), set(), []

    def uneven(outputs, image):
        busy.add(threading.get_ident())
        time.sleep(next(pauses))
        peak.append(len(busy))
        return outputs[0][0] * 255

    with tvmrun.load(colours, threads=threads) as model:
        frames = tvmrun.stream(model, video, postprocess=uneven)
        results = list(frames)
    assert_right_frames(results, range(40))
    assert [result.time for result in results] == pytest.approx(np.arange(40) / 25)
    assert min(threads, 2) <= max(peak) <= threads
    report = frames.report()
    assert (report.frames, report.dropped, report.corrupt, report.truncated) == (40, 0, 0, False)
    assert {stage.count for stage in report.stages.values()} == {40}
    assert not lanes()


def test_results_are_right_while_both_plans_are_tried(classifier, tmp_path):
    video, names = media.write_video(tmp_path / "long.avi", 100), set()

    def preprocess(image):
        names.add(threading.current_thread().name)
        time.sleep(0.01)  # long enough for the trial to end within the video
        return cv2.dnn.blobFromImage(image, 1 / 255, (64, 64))

    with tvmrun.load(classifier, threads=2) as model:
        results = list(tvmrun.stream(model, video, preprocess=preprocess, postprocess=lambda y, _: y[0]))
    assert [result.frame for result in results] == list(range(100))
    assert names == {"tvmrun-lane-0", "tvmrun-lane-1"}
    for result in results[::9]:
        feed = {"input": preprocess(result.image)}
        assert_close(result.value, reference(classifier.with_suffix(".onnx"), feed)[0])


def test_the_loaded_model_runs_even_if_its_file_is_replaced(colours, classifier, video, tmp_path):
    path = shutil.copy(colours, tmp_path)
    with tvmrun.load(path, threads=2) as model:
        shutil.move(shutil.copy(classifier, tmp_path), path)
        assert_right_frames(list(means(model, video)), range(40))


def test_lanes_keep_to_the_chosen_cores_and_leave_the_caller_alone(colours, video):
    before = os.sched_getaffinity(0), cv2.getNumThreads()
    core = max(before[0])
    with tvmrun.load(colours, threads=2, cpus=[core]) as model:
        results = tvmrun.stream(model, video, postprocess=lambda *_: tuple(os.sched_getaffinity(0)))
        assert {result.value for result in results} == {(core,)}
    assert (os.sched_getaffinity(0), cv2.getNumThreads()) == before


def test_reading_waits_for_a_slow_consumer_and_stops_when_it_leaves(model, video):
    seen = []
    frames = tvmrun.stream(model, video, postprocess=lambda *_: seen.append(1))
    next(frames)
    time.sleep(0.2)
    del frames
    assert len(seen) <= 10
    assert not lanes()


@pytest.mark.parametrize("action", ["__next__", "report"])
def test_a_stream_goes_on_and_closes_after_ctrl_c_anywhere(model, video, action):
    def interrupt_streams():
        streams = [means(model, video)]
        for _ in at_each_place(lambda: getattr(streams[-1], action)()):
            *_, last = streams[-1]
            assert last.frame == streams[-1].report().frames - 1
            assert not lanes()
            streams.append(means(model, video))
        streams[-1].close()

    within_a_minute(interrupt_streams)


def test_an_error_in_a_users_function_follows_the_frames_before_it(model, video):
    def postprocess(outputs, image):
        if np.allclose(outputs[0][0] * 255, media.colour(7), atol=6):
            raise KeyError("mine")

    frames = tvmrun.stream(model, video, postprocess=postprocess)
    assert [result.frame for result in itertools.islice(frames, 7)] == list(range(7))
    with pytest.raises(KeyError, match="mine"):
        next(frames)
    assert not list(frames) and not lanes()


def test_a_corrupt_frame_leaves_a_gap(model, video, caplog):
    content = bytearray(video.read_bytes())
    start = [i for i in range(len(content)) if content[i : i + 3] == b"\xff\xd8\xff"][10]
    size = int.from_bytes(content[start - 4 : start], "little")
    content[start : start + size] = bytes(size)
    video.write_bytes(content)
    frames = means(model, video)
    assert_right_frames(list(frames), [n for n in range(40) if n != 10])
    assert (frames.report().corrupt, frames.report().truncated) == (1, False)
    assert "1 corrupt frame(s) from frame 10" in caplog.text


def test_a_truncated_video_gives_the_frames_that_it_has(model, video, caplog):
    content = video.read_bytes()
    video.write_bytes(
        content[: [i for i in range(len(content)) if content[i : i + 3] == b"\xff\xd8\xff"][25]]
    )
    frames = means(model, video)
    assert_right_frames(list(frames), range(25))
    assert frames.report().truncated
    assert "1.00 s of the 1.60 s" in caplog.text


def test_more_decoder_threads_lose_and_repeat_no_frame(tmp_path):
    video = media.write_video(tmp_path / "clip.mp4", 30, "mp4v")
    source = open_source(video, Video())
    frames = [source.read() for _ in range(17)]
    source.use_decoder_threads(3)
    frames += iter(source.read, None)
    assert source.decoder_threads == 3
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 25)
    np.testing.assert_array_equal([frame.load() for frame in frames], media.read_video(video))


def test_a_folder_is_read_in_natural_order_past_bad_files(model, tmp_path, caplog):
    names = ["Frame1.png", "frame2.JPG", "frame3.png", "frame10.bmp", "é 1.png"]
    for number, name in enumerate(names):
        cv2.imwrite(str(tmp_path / name), media.picture(number, 20 + number, 9))
    for name in ("frame3.png", "._Frame1.png", "notes.txt"):
        (tmp_path / name).write_bytes(b"")
    frames = means(model, tmp_path)
    results = list(frames)
    assert_right_frames(results, [0, 1, 3, 4])
    assert [result.file for result in results] == [*names[:2], *names[3:]]
    assert frames.report().corrupt == 1
    assert "frame3.png" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.mp4", None, "does not exist"),
        ("", None, "holds no images"),
        ("empty.mp4", b"", "not a video"),
        ("notes.txt", b"some words\n" * 500, "not a video"),
        ("broken.jpg", b"some words", "no frame of"),
        (os.fsdecode(b"caf\xe9.avi"), b"", "not UTF-8"),
    ],
)
def test_a_bad_source_is_refused(model, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(tvmrun.Error, match=message):
        list(tvmrun.stream(model, tmp_path / name))
    assert not lanes()


def test_a_missing_camera_is_refused(model):
    with pytest.raises(tvmrun.Error, match="camera /dev/video987"):
        tvmrun.stream(model, "987")


def test_a_url_with_a_length_is_read_as_a_file(model, tmp_path):
    media.write_video(tmp_path / "clip.avi", 40)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        results = list(means(model, f"http://127.0.0.1:{server.server_port}/clip.avi"))
        server.shutdown()
    assert_right_frames(results, range(40))


def test_a_live_source_drops_stale_frames_and_counts_them(model, camera):
    with means(model, camera.url) as frames:
        numbers = [next(frames).frame]
        wait_until(lambda: frames.report().dropped > numbers[0] + 30)
        numbers += [next(frames).frame for _ in range(5)]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] > numbers[0] + 30
    assert frames.report().dropped >= numbers[-1] + 1 - len(numbers)


@pytest.mark.parametrize("fault", ["hang_up", "frozen"])
def test_a_live_source_reconnects(model, camera, caplog, fault):
    with means(model, camera.url, timeout=2) as frames:
        last = next(frames).frame
        getattr(camera, fault).set()
        wait_until(lambda: "reconnecting" in caplog.text)
        camera.frozen.clear()
        wait_until(lambda: frames.report().reconnects)
        assert list(itertools.islice(frames, 10))[-1].frame >= last + 10


def test_a_live_source_that_stays_away_is_an_error_that_hides_its_password(model, camera, caplog):
    frames = means(model, f"http://admin:hunter2@{camera.address}/video?token=hunter2", reconnect=0.3)
    next(frames)
    camera.close()
    with pytest.raises(tvmrun.Error, match=r"has sent nothing for 0\.3 s") as failure:
        list(frames)
    assert camera.address in str(failure.value)
    assert "hunter2" not in str(failure.value) + caplog.text


def test_without_reconnection_a_live_source_just_ends(model, camera):
    frames = means(model, camera.url, reconnect=0)
    next(frames)
    camera.hang_up.set()
    assert len(list(frames)) + 1 == frames.report().frames
    assert frames.report().reconnects == 0
