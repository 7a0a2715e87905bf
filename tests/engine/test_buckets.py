"""What padding for CUDA graphs costs."""

import random

import numpy as np
import pytest

from lown.decoding.selection import TableSizes
from lown.engine.buckets import bucket_for, padded
from lown.layers.batch import whole_sequences
from lown.layers.flops import FlopModel

LLADA_V = FlopModel(32, 4096, 4096, 12288, 126349)
FREE_ROWS = 128


def batch_of(lengths, masks):
    logit_rows = np.concatenate([np.arange(end - masks, end) for end in np.cumsum(lengths)])
    batch = whole_sequences(lengths, np.arange(sum(lengths)), logit_rows)
    return batch, TableSizes(len(lengths), masks, len(logit_rows))


def arithmetic(batch):
    rows, logit_rows = (max(len(each), FREE_ROWS) for each in (batch.token_ids, batch.logit_rows))
    return LLADA_V.layer_flops(rows, 0) + LLADA_V.head_flops(logit_rows)


@pytest.mark.parametrize("seed", range(40))
def test_padding_adds_at_most_a_tenth_to_a_decode(seed):
    rng = random.Random(seed)
    gen_length = rng.choice([32, 100, 128, 256])
    requests = rng.randint(1, 512 // (gen_length + 60))
    lengths = [gen_length + rng.randint(1, 60) for _ in range(requests)]
    real = with_padding = 0
    for masks in range(gen_length, 0, -1):
        batch, sizes = batch_of(lengths, masks)
        longer = padded(batch, bucket_for(batch, sizes), None)
        assert np.array_equal(longer.logit_rows[: sizes.candidates], batch.logit_rows)
        real += arithmetic(batch)
        with_padding += arithmetic(longer)
    assert with_padding <= 1.1 * real


def test_a_pass_that_outlasts_its_launches_has_no_graph():
    assert bucket_for(*batch_of([512], 512)).num_tokens == 512
    assert bucket_for(*batch_of([257, 256], 8)) is None
