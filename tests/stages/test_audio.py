"""`decode_audio`, against miniaudio's decoders, the `wave` module and tones worked out by hand."""

import io
import struct
import wave

import miniaudio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import shardstream as ss

FORMATS = ["WAV", "FLAC", "OGG", "MP3"]


def tones(rate, pitches=(440, 1000)):
    """One second, with a pitch in each channel."""
    return 0.4 * np.sin(2 * np.pi * np.arange(rate)[:, None] / rate * pitches)


def encoded(samples, rate, format, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, **options)
    return file.getvalue()


def decoded(data, **options):
    return ss.from_items([{"clip": data}]).decode_audio("clip", **options)[0]["clip"]


@pytest.mark.parametrize("format", FORMATS)
def test_samples_agree_with_another_decoder(format):
    data = encoded(tones(44100), 44100, format)
    other = miniaudio.decode(data, miniaudio.SampleFormat.FLOAT32, 2, 44100)
    got = decoded(data, mono=False)
    assert (got.dtype, got.shape) == (np.float32, (44100, 2))
    np.testing.assert_allclose(got, np.reshape(other.samples, (-1, 2)), atol=1e-4)
    np.testing.assert_allclose(decoded(data), got.mean(1), atol=1e-7)


def test_sixteen_bits_are_scaled_to_one():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(struct.pack("<3h", -32768, 0, 16384))
    assert decoded(file.getvalue()).tolist() == [-1, 0, 0.5]
    assert decoded(file.getvalue(), mono=False).tolist() == [[-1], [0], [0.5]]


@pytest.mark.parametrize("stored", [8000, 16000, 44100])
def test_resampling_keeps_the_pitch(stored):
    got = decoded(encoded(tones(stored), stored, "FLAC"), rate=16000, mono=False)
    assert (got.dtype, got.shape) == (np.float32, (16000, 2))
    np.testing.assert_allclose(got[200:-200], tones(16000)[200:-200], atol=1e-3)


def test_a_pitch_too_high_for_the_rate_is_removed():
    got = decoded(encoded(tones(48000, [11000]), 48000, "WAV"), rate=16000)
    assert np.abs(got[200:-200]).max() < 1e-3


@pytest.mark.parametrize("format", [*FORMATS, "RF64"])
def test_a_cut_clip_is_an_error_and_a_tag_after_it_is_not(format):
    data = encoded(np.random.default_rng(0).normal(0, 0.1, 48000), 48000, format)
    for end in (0, 20, len(data) * 2 // 3, len(data) - 30, max(0, data.rfind(b"OggS"))):
        with pytest.raises(ss.ElementError, match=r"cut short|damaged"):
            decoded(data[:end])
    assert len(decoded(data + b"TAG" + bytes(125))) == 48000


def test_a_wav_written_to_a_pipe_is_whole():
    data = encoded(tones(8000), 8000, "WAV")
    unknown = b"\xff" * 4
    assert len(decoded(data[:4] + unknown + data[8:40] + unknown + data[44:])) == 8000


def test_an_mp3_that_states_no_length_is_read_to_its_end():
    samples = np.random.default_rng(0).normal(0, 0.1, 96000) * (np.arange(96000) > 40000)
    data = encoded(samples, 48000, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)
    got, whole = decoded(data.replace(b"Xing", bytes(4))), decoded(data)
    start = 1152 + 1105  # The blanked header is a silent frame, and then comes the codec's delay.
    np.testing.assert_allclose(got[start : start + 96000], whole, atol=1e-4)


def test_an_mp3_behind_a_tag_has_its_exact_length():
    tag = b"ID3\3\0\0\0\0\2\1" + bytes(257)
    assert len(decoded(tag + encoded(tones(16000), 16000, "MP3"))) == 16000


def test_joined_ogg_files_are_refused():
    first, second = (encoded(tones(8000), 8000, "OGG") for _ in range(2))
    with pytest.raises(ss.ElementError, match="joined"):
        decoded(first + second)


def test_a_clip_that_would_be_huge_is_refused():
    with pytest.raises(ss.ElementError, match="536,870,912 allowed"):
        decoded(encoded(np.zeros(40000), 1, "WAV"), rate=16000)


def test_the_hubs_clips_are_batched_on_workers_and_a_broken_one_is_named(tmp_path):
    files = [encoded(tones(8000)[: 1000 * n], 8000, "FLAC") for n in (1, 2, 3)]
    files.insert(1, b"<html>")
    rows = [{"audio": {"bytes": data, "path": "a.flac"}, "n": n} for n, data in enumerate(files)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "clips.parquet")
    ds = ss.open(tmp_path / "clips.parquet")
    with pytest.raises(ss.ElementError, match=r"(?s)not a sound file.*record 1 of .*clips"):
        list(ds.decode_audio("audio"))
    clips = ds.decode_audio("audio", rate=16000, on_error="skip", max_error_rate=0.5)
    assert repr(clips.spec["audio"]) == "float32[?]"
    with ss.Loader(clips.padded_batch(3, mask=True), workers=1) as loader:
        (batch,) = loader
    assert batch["n"].tolist() == [0, 2, 3]
    assert batch["audio_mask"].sum(1).tolist() == [2000, 4000, 6000]
