import random

from twofold.common.gemm.buckets import batch_bucket, row_bucket, row_buckets, table_limit


def test_every_size_has_a_near_bucket_that_its_table_holds():
    rng = random.Random(0)
    for size in (*range(1, 300), *(int(2 ** rng.uniform(8, 31)) for _ in range(100))):
        rows, batches = row_bucket(size), batch_bucket(size)
        assert size <= rows < size + max(64, size / 64) and size <= batches <= 1.125 * size
        assert (row_bucket(rows), batch_bucket(batches)) == (rows, batches)
        assert rows in row_buckets(table_limit(rows))
