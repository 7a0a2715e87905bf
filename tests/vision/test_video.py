import re
import struct
import sys
import wave
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, features

import lown
from lown.engine.planning import make_plan
from lown.evaluation import Sample, compare
from lown.vision import video as video_module
from lown.vision.sampling import FrameSampling
from lown.vision.sources import hold_video_file
from lown.vision.video import probe
from support.helpers import steps_of

clips = pytest.importorskip("support.clips", reason="needs PyAV")
FORMATS = pytest.mark.parametrize("suffix", [".mp4", ".webm"])


def sampled(path, sampling):
    return hold_video_file(path, sampling).read(lambda frame: frame)


def told_times(path, sampling):
    text = hold_video_file(path, sampling).time_text
    return [float(time) for time in re.findall(r"(\d+\.\d+)s", text)]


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
    assert numbers(path, FrameSampling(64, fps=1)) == [0, 20, 22, 24, 26, 28]
    assert told_times(path, FrameSampling(64, fps=1)) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "vp8.webm"])
@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (FrameSampling(64, fps=1), [0, 0.8, 2, 4, 6, 8, 10]),
        (FrameSampling(3, fps=1), [0, 4, 10]),
        (FrameSampling(6), [0, 2, 4, 6, 8, 10]),
    ],
)
def test_the_times_told_are_the_frames_own(tmp_path, name, sampling, expected):
    times = [*range(0, 900, 100), 2000, 4000, 6000, 8000, 10000]
    codec = "libvpx" if name == "vp8.webm" else None
    path = clips.write_clip(tmp_path / name, len(times), times=times, codec=codec)
    assert told_times(path, sampling) == expected
    assert [times[number] / 1000 for number in numbers(path, sampling)] == expected
    assert 10 <= probe(path).duration <= 12


@pytest.mark.parametrize(
    ("rate", "fps", "indices", "times"),
    [
        (30, 1, [0, 30], [0, 1]),  # WebM rounds its times to milliseconds
        (30, 2, [0, 15, 30], [0, 0.5, 1]),
        (10, 0.5, [0, 20], [0, 2]),
    ],
)
def test_a_constant_rate_keeps_upstreams_indices(tmp_path, rate, fps, indices, times):
    path = clips.write_clip(tmp_path / "a.webm", 40, rate=rate)
    assert probe(path).uneven_times is None
    assert numbers(path, FrameSampling(64, fps)) == indices
    assert told_times(path, FrameSampling(64, fps)) == times


@pytest.mark.parametrize("suffix", ["avif", "webp", "gif", "png", "tiff"])
def test_an_animation_gives_all_its_frames(tmp_path, monkeypatch, suffix):
    if suffix == "avif" and "avif" not in features.get_supported():
        pytest.skip("this Pillow has no AVIF")
    monkeypatch.setitem(sys.modules, "av", None)
    first, *rest = (Image.new("RGB", (64, 48), (8 + 4 * n,) * 3) for n in (0, 20, 40))
    path = tmp_path / f"a.{suffix}"
    first.save(path, save_all=True, append_images=rest, duration=[1000] * 3, lossless=True)
    assert numbers(path, FrameSampling(64, fps=1)) == [0, 20, 40]
    assert told_times(path, FrameSampling(64, fps=1)) == [0, 1, 2]
    assert probe(path).duration == 3


def test_an_animation_with_a_pause(tmp_path):
    first, *rest = (Image.new("L", (8, 8), 8 + 4 * n) for n in range(4))
    path = tmp_path / "a.webp"
    durations = [100, 100, 2800, 500]
    first.save(path, save_all=True, append_images=rest, duration=durations, lossless=True)
    assert numbers(path, FrameSampling(64, fps=1)) == [0, 2, 3]
    assert told_times(path, FrameSampling(64, fps=1)) == [0, 0.2, 3]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises((ValueError, OSError), match=r"a\.webp"):
        probe(path)


def test_a_comparison_counts_an_avis_frames_once(demo, tmp_path, monkeypatch):
    path = clips.write_clip(tmp_path / "a.avi", 9)
    scans, scan = [], video_module._scan
    monkeypatch.setattr(video_module, "_scan", lambda *given: scans.append(1) or scan(*given))
    compare(demo, [Sample(0, lown.Request("What?", video=path, max_frames=1, gen_length=2))])
    assert len(scans) == 1
    assert probe(clips.write_clip(path, 5)).frames == 5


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


@pytest.mark.parametrize("swaps_axes", [False, True])
@pytest.mark.parametrize("first", [1, -1])
@pytest.mark.parametrize("second", [1, -1])
def test_every_display_matrix(tmp_path, swaps_axes, first, second):
    """By the MP4 standard, a player shows the pixel (x, y) at (a x + c y, b x + d y)."""
    a, b, c, d = (0, first, second, 0) if swaps_axes else (first, 0, 0, second)
    path = clips.write_clip(tmp_path / "a.mp4", 1)
    stored = np.array(sampled(path, FrameSampling(1))[0])
    content = bytearray(path.read_bytes())
    matrix = (a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, *matrix)
    path.write_bytes(content)

    y, x = np.indices(stored.shape[:2])
    new_x, new_y = a * x + c * y, b * x + d * y
    shown = np.array(sampled(path, FrameSampling(1))[0])
    assert (shown[new_y - new_y.min(), new_x - new_x.min()] == stored).all()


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


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
@pytest.mark.parametrize(("aspect", "width"), [(Fraction(3, 2), 96), (Fraction(1, 2), 32)])
def test_pixels_that_are_not_square_are_stretched_before_the_turn(tmp_path, suffix, aspect, width):
    path = clips.write_clip(tmp_path / f"a{suffix}", 2, tags={"sample_aspect_ratio": aspect})
    assert sampled(path, FrameSampling(1))[0].size == (width, 48)
    if suffix == ".mp4":
        assert sampled(clips.turn_clockwise(path), FrameSampling(1))[0].size == (48, width)


PQ, HLG = 16, 18


def shown_colour(path, transfer, signal):
    """Write one flat frame as a phone does, in 10-bit BT.2020, and return the colour read back."""
    red, green, blue = signal
    luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
    codes = (64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746)
    frame = clips.av.VideoFrame(64, 80, "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(code), "<u2").tobytes())
    with clips.av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 1, {"qp": "0"}, width=64, height=80)
        codec = stream.codec_context
        codec.pix_fmt, codec.color_trc = "yuv420p10le", transfer
        codec.colorspace = codec.color_primaries = 9
        container.mux([*stream.encode(frame), *stream.encode()])
    return sampled(path, FrameSampling(1))[0].getpixel((32, 72))


@pytest.mark.parametrize(
    ("transfer", "signal", "expected"),
    [
        # BT.2408's levels. A grey card is 26 nits of white's 203, which gamma 2.4 codes as 108.
        (PQ, (0, 0, 0), (0, 0, 0)),
        (HLG, (0, 0, 0), (0, 0, 0)),
        (PQ, (0.38,) * 3, (108,) * 3),
        (HLG, (0.38,) * 3, (108,) * 3),
        # White is compressed to 0.75, and 1,000 nits to 0.95.
        (PQ, (0.58,) * 3, (226,) * 3),
        (HLG, (0.75,) * 3, (226,) * 3),
        (PQ, (0.752,) * 3, (249,) * 3),
        (HLG, (1,) * 3, (249,) * 3),
    ],
)
@pytest.mark.filterwarnings("error")
def test_high_dynamic_range_is_tone_mapped(tmp_path, transfer, signal, expected):
    assert shown_colour(tmp_path / "a.mp4", transfer, signal) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(("transfer", "codes"), [(PQ, (531, 351, 257)), (HLG, (685, 297, 181))])
def test_the_red_of_standard_range_is_red_again(tmp_path, transfer, codes):
    """BT.709's red at white's level, in 10-bit codes. Unmapped, it is a pale brown."""
    red, green, blue = shown_colour(tmp_path / "a.mp4", transfer, (np.array(codes) - 64) / 876)
    assert red > 200 and max(green, blue) < 30
