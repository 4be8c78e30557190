"""A spool that opens on a disk that cannot be written."""

from contextlib import closing

import pytest

from floorflow_edge.service.spool import WRITE_DELAY_SECONDS, Spool
from support.disks import fail_file_writes
from support.lanes import build_lane_batch


@pytest.mark.parametrize("stored_count", [0, 2])
def test_spool_sends_all_batches_in_order_and_recovers_when_disk_is_unwritable(
    tmp_path, caplog, stored_count
):
    path = tmp_path / "spool.db"
    batches = [build_lane_batch(second, second + 1) for second in range(stored_count + 1)]
    if stored_count:
        with closing(Spool(path, 3600, 0)) as spool:
            spool.append_batches(batches[:-1], 0)
    with fail_file_writes():
        spool = Spool(path, 3600, 0)
        spool.append_batches(batches[-1:], 0)
        spool.flush_and_expire(2 * WRITE_DELAY_SECONDS)
        _, sent_batches = spool.read_oldest_batches(1 << 20)
    assert sent_batches == batches
    assert caplog.text.count("frames wait in memory") == 1
    spool.flush_and_expire(4 * WRITE_DELAY_SECONDS)
    with closing(spool), closing(Spool(path, 3600, 0)) as restarted_spool:
        assert restarted_spool.read_oldest_batches(1 << 20)[1] == batches
