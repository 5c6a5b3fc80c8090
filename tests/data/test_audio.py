import os

import numpy as np
import pytest
import soundfile
from kit import convert, model, normal, weight

import trtamp
from trtamp.data.samples import read_samples
from trtamp.graph.model import Variable
from trtamp.options import DataOptions


def tone(seconds, rate=16000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def feeds(data, preprocess, **shapes):
    inputs = [Variable(name, np.dtype("f4" if name == "x" else "i8"), shape) for name, shape in shapes.items()]
    return [batch.feed for batch in read_samples(data, inputs, None, DataOptions(preprocess=preprocess))]


@pytest.mark.parametrize(
    ("name", "rate", "error"),
    [
        ("a.wav", 16000, 1e-4),
        ("a.WAV", 8000, 1e-3),
        ("a.flac", 44100, 1e-3),
        ("a.ogg", 48000, 0.03),
        ("a.mp3", 22050, 0.03),
    ],
)
def test_any_format_and_rate_gives_the_same_mono_clip(tmp_path, name, rate, error):
    wave = tone(0.5, rate)
    soundfile.write(tmp_path / name, np.stack([1.5 * wave, 0.5 * wave], 1), rate)
    (tmp_path / name).rename(tmp_path / os.fsdecode(b"caf\xe9" + name.encode()))
    for stray in ("cover.jpg", "transcript.txt"):
        (tmp_path / stray).touch()
    (feed,) = feeds(tmp_path, "waveform", x=["N", "T"])
    assert feed["x"].shape == (1, 8000) and np.abs(feed["x"][0] - tone(0.5))[1000:-1000].max() < error


@pytest.mark.parametrize(
    ("declared", "shape"),
    [(["T"], (400,)), (["N", 1, "T"], (1, 1, 400)), ([1, "T", 1], (1, 400, 1)), ([2, 400], (2, 400))],
)
def test_a_long_clip_is_cut_and_laid_out_as_the_model_takes_it(tmp_path, declared, shape):
    soundfile.write(tmp_path / "a.wav", tone(1, 8000), 8000, "FLOAT")
    (feed,) = feeds(tmp_path / "a.wav", "waveform,rate=8000,seconds=0.05", x=declared)
    assert feed["x"].shape == shape and np.array_equal(feed["x"].ravel()[:400], tone(0.05, 8000))


def test_a_short_clip_is_normalized_before_it_is_padded(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(0.1) + 0.2, 16000)
    (feed,) = feeds(tmp_path, "wav2vec2", x=["N", 2000], attention_mask=["N", 2000], lengths=["N"])
    clip, padding = np.split(feed["x"][0], [1600])
    assert (clip.mean(), clip.std()) == pytest.approx((0, 1), abs=1e-4) and not padding.any()
    assert feed["lengths"].tolist() == [1600] and feed["attention_mask"].tolist() == [[1] * 1600 + [0] * 400]


@pytest.mark.parametrize(
    ("mels", "seconds", "expected"),
    [
        (80, 1, [0.98621, 1.29352, 0.75738, 0.2313, -0.5618, 1.4382, -0.55589]),
        (128, 31, [0.91045, -0.51465, -0.51465, 1.48535, 1.4826, 1.48535, -0.40014]),
    ],
)
def test_whispers_features_are_those_of_transformers(tmp_path, mels, seconds, expected):
    """The values are from WhisperFeatureExtractor, for the same clip."""
    soundfile.write(tmp_path / "a.wav", tone(seconds) + tone(seconds, hertz=3100) / 9, 16000, "FLOAT")
    (feed,) = feeds(tmp_path, "whisper", x=["N", mels, "frames"])
    x = feed["x"][0]
    assert x.shape == (mels, 3000)
    assert [x[0, 0], x[12, 40], x[55, 100], x[18, 101], x[18, -1], x.max(), x.mean()] == pytest.approx(
        expected, abs=1e-4
    )


def test_class_folders_of_clips_compile_for_the_lengths_that_they_have(tmp_path):
    for index in range(64):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        soundfile.write(tmp_path / "ab"[index % 2] / f"{index}.flac", normal(100 + index, scale=0.1), 16000)
    source = model("(float[N,1,T] x) => (float[N,16,U] y) { y = Conv(x, w) }", w=weight(16, 1, 9))
    result = convert(source, data=tmp_path, preprocess="wav2vec2")
    assert result.verification.passed and result.manifest.profiles[0]["x"].max == (32, 1, 163)


@pytest.mark.parametrize(
    ("preprocess", "shape", "message"),
    [
        (None, ["N", "T"], "holds audio.*wav2vec2"),
        ("wisper", ["N", "T"], "Did you mean 'whisper'"),
        ("rate=8000", ["N", "T"], "needs one of"),
        ("waveform,rate=0", ["N", "T"], "Cannot use rate"),
        ("whisper,rate=8000", ["N", 80, 3000], "does not apply"),
        ("whisper,mels=128", ["N", 80, 3000], "fixes that size"),
        ("waveform", ["N", 80, 3000], "Choose another"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(tmp_path, preprocess, shape, message):
    soundfile.write(tmp_path / "a.wav", tone(0.1), 16000)
    with pytest.raises(trtamp.InputError, match=message):
        feeds(tmp_path, preprocess, x=shape)


@pytest.mark.parametrize(("clip", "message"), [(None, "Cannot decode"), ([], "is empty"), ([np.nan], "holds NaN")])
def test_a_bad_file_is_named(tmp_path, clip, message):
    (tmp_path / "bad.wav").write_bytes(b"RIFF and no more")
    if clip is not None:
        soundfile.write(tmp_path / "bad.wav", np.float32(clip), 16000, "FLOAT")
    with pytest.raises(trtamp.InputError, match=message) as caught:
        feeds(tmp_path, "wav2vec2", x=["N", "T"])
    assert "bad.wav" in str(caught.value)
