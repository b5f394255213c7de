"""Random access to TFRecord files, which TFDS itself provides only for ArrayRecord."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import fsspec

from uapjax.errors import InputError

_CHECKSUM_BYTES = 4
_HEADER_BYTES = 8 + _CHECKSUM_BYTES  # the record's length, and its checksum
_MASK_OFFSET = 0xA282EAD8


class TFRecordReader:
    """The records that TFDS `FileInstruction`s select. Each shard is indexed at its first read."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self._shards = shards
        self._shard_starts = list(itertools.accumulate((shard.take for shard in shards), initial=0))
        self._byte_ranges: dict[int, list[tuple[int, int]]] = {}  # by shard index

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def __getitem__(self, index: int) -> bytes:
        shard_index = bisect.bisect_right(self._shard_starts, index) - 1
        shard = self._shards[shard_index]
        filesystem, path = fsspec.url_to_fs(str(shard.filename))
        if shard_index not in self._byte_ranges:
            self._byte_ranges[shard_index] = _scan_shard(filesystem, path, shard.skip + shard.take)
        record_index = shard.skip + index - self._shard_starts[shard_index]
        start, end = self._byte_ranges[shard_index][record_index]
        # Keywords are required: the second positional parameter of s3fs is `version_id`.
        content = filesystem.cat_file(path, start=start, end=end + _CHECKSUM_BYTES)
        return _verify_checksum(content, path, record_index)


def _verify_checksum(content: bytes, path: str, record_index: int) -> bytes:
    """Return `content` without its last four bytes, which must be its masked CRC-32C."""
    import google_crc32c

    data, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + _MASK_OFFSET) % 2**32 != int.from_bytes(checksum, "little"):
        raise InputError(f"{path} is corrupt: record {record_index} has a wrong checksum")
    return data


def _scan_shard(filesystem: Any, path: str, record_count: int) -> list[tuple[int, int]]:
    """Return the start and end offsets of the first `record_count` records."""
    byte_ranges: list[tuple[int, int]] = []
    offset = 0
    file_size = filesystem.size(path)
    with filesystem.open(path, "rb") as file:
        while len(byte_ranges) < record_count and offset + _HEADER_BYTES <= file_size:
            file.seek(offset)
            length_bytes = _verify_checksum(file.read(_HEADER_BYTES), path, len(byte_ranges))
            length = int.from_bytes(length_bytes, "little")
            start = offset + _HEADER_BYTES
            byte_ranges.append((start, start + length))
            offset = start + length + _CHECKSUM_BYTES
    if len(byte_ranges) < record_count or offset > file_size:
        raise InputError(f"{path} is truncated or corrupt; expected {record_count:,} records")
    return byte_ranges
