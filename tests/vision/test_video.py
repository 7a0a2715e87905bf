import sys
import wave

import pytest

import lown
from lown.engine.planning import make_plan
from lown.vision.sampling import FrameSampling
from lown.vision.video import probe, read_frames
from tests.helpers import steps_of

clips = pytest.importorskip("tests.clips", reason="needs PyAV")
FORMATS = pytest.mark.parametrize("suffix", [".mp4", ".webm"])


def sampled(path, sampling):
    clip = probe(path)
    return read_frames(clip, sampling.choose(clip.frames, clip.rate)[0], lambda frame: frame)


def numbers(path, sampling):
    return [clips.frame_number(frame) for frame in sampled(path, sampling)]


@FORMATS
@pytest.mark.parametrize(
    ("frames", "sampling", "expected"),
    [
        (45, FrameSampling(64, fps=1), [0, 10, 20, 30, 40]),
        (45, FrameSampling(3, fps=1), [0, 22, 44]),
        (3, FrameSampling(6), [0, 0, 0, 1, 1, 2]),
        (1, FrameSampling(2), [0, 0]),
        (1, FrameSampling(64, fps=1), [0]),
    ],
)
def test_sampled_frames(tmp_path, suffix, frames, sampling, expected):
    assert numbers(clips.write_clip(tmp_path / f"a{suffix}", frames), sampling) == expected


@FORMATS
def test_variable_frame_rate(tmp_path, suffix):
    times = [*range(0, 1000, 50), *range(1000, 6000, 500)]
    path = clips.write_clip(tmp_path / f"a{suffix}", 30, rate=20, times=times)
    assert probe(path).frames == 30 and probe(path).rate == pytest.approx(5.3, abs=0.4)
    assert numbers(path, FrameSampling(64, fps=1)) == [0, 5, 10, 15, 20, 25]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.webm", {"live": "1"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("vp8.webm", {"codec": "libvpx"}),
    ],
)
def test_no_frame_count_in_the_header(tmp_path, name, options):
    path = clips.write_clip(tmp_path / name, 21, **options)
    with clips.av.open(str(path)) as container:
        assert container.streams.video[0].frames == 0
    assert numbers(path, FrameSampling(3)) == [0, 10, 20]


def test_a_title_that_is_not_utf_8(tmp_path):
    path = clips.write_clip(tmp_path / "a.mp4", 3)
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert numbers(path, FrameSampling(3)) == [0, 1, 2]


def test_rotation(tmp_path):
    (frame,) = sampled(
        clips.turn_clockwise(clips.write_clip(tmp_path / "моё видео: 1.mp4", 2)), FrameSampling(1)
    )
    assert frame.size == (48, 64)
    assert frame.getpixel((44, 4))[0] > 200 > frame.getpixel((4, 4))[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [("cut.mp4", {}), ("cut.mp4", {"movflags": "faststart"}), ("cut.webm", {}), ("cut.avi", {})],
)
def test_a_cut_file_is_named(tmp_path, name, options):
    path = clips.write_clip(tmp_path / name, 300, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=f"{name}: .*cut"):
        probe(path)


def test_files_that_are_not_videos_are_named(tmp_path, monkeypatch):
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with pytest.raises(ValueError, match=r"sound\.mp4: .*no video stream"):
        probe(tmp_path / "sound.mp4")
    (tmp_path / "words.mp4").write_text("hello")
    with pytest.raises(ValueError, match=r"words\.mp4: not a video"):
        probe(tmp_path / "words.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match="`video` extra"):
        probe(tmp_path / "words.mp4")


@pytest.mark.parametrize(
    ("family", "options", "frames"),
    [
        ("llada-v", {}, 32),
        ("llada-v", {"max_frames": 3}, 3),
        ("vidlada", {}, 5),
        ("vidlada", {"fps": 2}, 9),
        ("vidlada", {"fps": 0}, 64),
    ],
)
def test_each_family_samples_its_own_way(tiny, tmp_path, family, options, frames):
    request = lown.Request([5, -200, 6], video=clips.write_clip(tmp_path / "a.mp4", 45), **options)
    assert make_plan(tiny(family).parts, request).visual_tokens == 210 * frames


def test_a_file_decodes_as_its_frames_do(tiny, tmp_path):
    model, path = tiny("vidlada"), clips.write_clip(tmp_path / "a.webm", 25)
    from_file, from_frames = (
        model.generate([5, -200, 6], video=video, gen_length=6)
        for video in (path, sampled(path, FrameSampling(64, fps=1)))
    )
    assert steps_of(from_file) == steps_of(from_frames)


def test_the_time_instruction_follows_the_placeholder(demo, tmp_path):
    path = clips.write_clip(tmp_path / "a.mp4", 20)
    timed = make_plan(demo.parts, lown.Request("What?", video=path, fps=1, time_instruction=True))
    assert "2.00 seconds, and 2 frames" in timed.visuals[0].time_text
    typed = make_plan(
        demo.parts, lown.Request(timed.visuals[0].time_text + "What?", video=path, fps=1)
    )
    assert timed.prompt_ids.tolist() == typed.prompt_ids.tolist()
