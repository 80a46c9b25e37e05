import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mdlm_megatron.data.order import SampleOrder


def visits(order, batch, count):
    return [order.sample(1 + index // batch, index % batch) for index in range(count)]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8).filter(sum), st.integers(0, 99), st.data())
def test_each_epoch_visits_each_sample_once(sizes, seed, data):
    total = sum(sizes)
    batch = data.draw(st.integers(1, total))
    seen = visits(SampleOrder(np.array(sizes), seed, batch, batch), batch, 3 * total)
    for epoch in range(3):
        assert sorted(seen[epoch * total : (epoch + 1) * total]) == list(range(total))


def test_epochs_and_seeds_shuffle_differently():
    first, other = (visits(SampleOrder(np.array([50, 50]), seed, 4, 4), 4, 200) for seed in (0, 1))
    assert len({tuple(first[:100]), tuple(first[100:]), tuple(other[:100]), tuple(range(100))}) == 4


def test_a_rank_reads_about_its_share_of_the_shards():
    order = SampleOrder(np.full(64, 100), 0, 32, 8)
    shards = {order.sample(step, slot) // 100 for step in range(1, 201) for slot in range(8, 16)}
    assert len(shards) <= 64 // 4 + 1
