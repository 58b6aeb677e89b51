import io
import struct
import zlib

import numpy as np
import pytest

from devir.runtime.saved import checksum


@pytest.mark.parametrize("nbytes", [1, 250, 300_000, 700_001])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_part_has_zlibs_checksum(nbytes, threads, tmp_path, monkeypatch):
    part = 300_000
    monkeypatch.setattr(checksum, "PART", part)
    monkeypatch.setattr(checksum, "thread_count", lambda _: threads)
    data = np.random.default_rng(nbytes).bytes(nbytes)
    trailer = b"".join(struct.pack("<I", zlib.crc32(data[at : at + part])) for at in range(0, nbytes, part))
    whole = b"".join(checksum.with_trailer([data[:7], b"", data[7:]]))
    assert whole == data + trailer and len(trailer) == checksum.trailer_bytes(nbytes, part)
    (tmp_path / "file").write_bytes(whole)
    with open(tmp_path / "file", "rb") as stream:
        for source in (stream, io.BytesIO(whole)):
            assert checksum.trailer_of(source, nbytes, part) == trailer
