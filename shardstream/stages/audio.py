"""The decoder of `ds.decode_audio`: soundfile reads a clip, and soxr resamples it."""

import io
import struct
from dataclasses import dataclass

import numpy as np

from shardstream.blocks.columns import Array
from shardstream.blocks.spec import Field
from shardstream.errors import MissingExtraError
from shardstream.stages.media import Decoder

try:
    import miniaudio
    import soundfile
    import soxr
except ImportError as error:
    raise MissingExtraError(
        f'decode_audio needs {error.name}: pip install "shardstream[audio]".'
    ) from error

MAX_SAMPLES = 1 << 29
"""Over all channels, before or after resampling. It is 2 GiB of float32."""

_PLACEHOLDER_SIZE = 0x7FFF0000
"""A program that writes WAV to a pipe cannot know the size, and gives one of at least this."""
_OGG_HEADER, _OGG_FIRST_PAGE, _OGG_LAST_PAGE = 27, 2, 4


@dataclass(frozen=True)
class AudioDecoder(Decoder):
    """Decodes a sound file to float32, mixes its channels if `mono`, and resamples it to `rate`."""

    rate: int | None
    mono: bool

    method = "decode_audio"

    @property
    def result(self) -> Field:
        return Field(np.dtype(np.float32), (None,) if self.mono else (None, None))

    def decode(self, data: bytes, key: int, out: Array | None) -> Array:
        wave, stored_rate = self._read(data)
        if self.mono:
            wave = sum(wave.T[1:], wave[:, 0]) / np.float32(wave.shape[1])  # `mean` is far slower.
        if self.rate not in (None, stored_rate):
            wave = soxr.resample(wave, stored_rate, self.rate)
        return wave

    def _read(self, data: bytes) -> tuple[Array, int]:
        """The clip as `[time, channels]`, and its rate."""
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                if file.format == "MP3" and not _mp3_states_length(data):
                    return self._read_to_end(data)
                if _is_cut_wav(data) or _is_cut_ogg(data):
                    raise ValueError("it is cut short")
                self._check_size(file.frames * file.channels, file.samplerate)
                wave = file.read(file.frames, "float32", always_2d=True)
                if len(wave) < file.frames:
                    raise ValueError(f"it is cut short, to {len(wave)} of {file.frames} samples")
                return wave, file.samplerate
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged or not a sound file ({error.error_string})") from None

    def _read_to_end(self, mp3: bytes) -> tuple[Array, int]:
        """Reads an MP3 that states no length. soundfile would guess one, and stop there."""
        info = miniaudio.mp3_get_info(mp3)
        self._check_size(info.num_frames * info.nchannels, info.sample_rate)
        samples = np.frombuffer(miniaudio.mp3_read_f32(mp3).samples, np.float32)
        return samples.reshape(-1, info.nchannels), info.sample_rate

    def _check_size(self, samples: int, rate: int) -> None:
        if not 0 < samples * max(1, (self.rate or rate) / rate) <= MAX_SAMPLES:
            raise ValueError(f"its header gives no samples, or over the {MAX_SAMPLES:,} allowed")


def _is_cut_wav(data: bytes) -> bool:
    """Whether a WAV file ends within its samples. soundfile would take it for a shorter clip."""
    at = 12
    while data.startswith((b"RIFF", b"RF64")) and at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data" and data.startswith(b"RF64"):
            return int.from_bytes(data[28:36], "little") > len(data) - at - 8
        if name == b"data":
            return bool(len(data) - at - 8 < size < _PLACEHOLDER_SIZE)
        at += 8 + size + size % 2
    return False


def _is_cut_ogg(data: bytes) -> bool:
    """The same for an Ogg file. It raises for joined ones, of which soundfile reads the first."""
    at, ended = 0, False
    while data.startswith(b"OggS", at) and (table := at + _OGG_HEADER) <= len(data):
        if ended and data[at + 5] & _OGG_FIRST_PAGE:
            raise ValueError("it is several Ogg files joined end to end")
        ended, body = bool(data[at + 5] & _OGG_LAST_PAGE), table + data[table - 1]
        at = body + sum(data[table:body])
    return at > len(data) or (at > 0 and not ended)


def _mp3_states_length(data: bytes) -> bool:
    """Whether an MP3's first frame is a Xing header, which gives its length."""
    # An ID3 tag may come first. Its size is in four bytes of seven bits.
    tag = 10 + sum(byte << 7 * k for k, byte in enumerate(data[9:5:-1]))
    start = tag if data.startswith(b"ID3") else 0
    return any(name in data[start : start + 48] for name in (b"Xing", b"Info"))
