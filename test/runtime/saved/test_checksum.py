import zlib

import numpy as np
import pytest

from devir.runtime.saved import checksum


@pytest.mark.parametrize("nbytes", [0, 1, 250, 700_001])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_parts_add_up_to_zlibs_checksum(nbytes, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(checksum, "_LEAST_PART", 100)
    monkeypatch.setattr(checksum, "thread_count", lambda _: threads)
    data = np.random.default_rng(nbytes).bytes(nbytes + 4)
    (tmp_path / "file").write_bytes(data)
    with open(tmp_path / "file", "rb") as stream:
        assert checksum.checksum_of(stream, nbytes) == zlib.crc32(data[:nbytes])
