import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from selfjig_tf import jigsaw
from selfjig_tf.images.jigsaw import sample_swapped_blocks


def create_image_pairs(count=16, height=9, width=9, dtype=np.uint8):
    """Probes and galleries that differ at every pixel."""
    probes = np.random.default_rng(0).integers(0, 100, (count, height, width, 3)).astype(dtype)
    return probes, probes[::-1] + dtype(100)


@given(
    st.integers(3, 20),
    st.integers(3, 20),
    st.integers(1, 9),
    st.integers(0, 2**40),
    st.sampled_from([np.uint8, np.float32]),
)
def test_each_block_comes_whole_from_the_same_place_of_one_image(height, width, max_blocks, seed, dtype):
    probes, galleries = create_image_pairs(4, height, width, dtype)
    mixed = jigsaw(probes, galleries, max_blocks, seed=(seed, 1)).numpy()
    assert mixed.dtype == dtype
    rows, columns = ([-(-size * index // 3) for index in range(4)] for size in (height, width))
    assert np.ptp(np.diff(rows)) <= 1
    for image, swapped in enumerate(sample_swapped_blocks(4, max_blocks, seed=(seed, 1)).numpy()):
        assert 1 <= swapped.sum() <= max_blocks
        for row, column in np.ndindex(3, 3):
            block = np.s_[image, rows[row] : rows[row + 1], columns[column] : columns[column + 1]]
            np.testing.assert_array_equal(mixed[block], (galleries if swapped[row, column] else probes)[block])


def test_places_and_counts_are_uniform():
    swapped = jigsaw(np.zeros((9000, 3, 3, 1)), np.ones((9000, 3, 3, 1)), 4, seed=(5, 6)).numpy().reshape(-1, 9)
    assert stats.chisquare(swapped.sum(axis=0)).pvalue > 0.01
    assert stats.chisquare(np.bincount(swapped.sum(axis=1).astype(int))[1:]).pvalue > 0.01


def test_exactly_m_blocks_can_be_asked_for():
    assert set(sample_swapped_blocks(50, 3, seed=(1, 2), min_blocks=3).numpy().sum(axis=(1, 2))) == {3}


def test_a_seed_repeats_and_another_differs():
    first, again, other = (jigsaw(*create_image_pairs(), seed=seed).numpy() for seed in [(1, 2), (1, 2), (1, 3)])
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_compiled_and_mapped_equal_eager(dtype):
    images, seed = create_image_pairs(height=10, width=14, dtype=dtype), tf.constant([1, 2])
    eager = jigsaw(*images, seed=(1, 2))
    np.testing.assert_array_equal(tf.function(jigsaw, jit_compile=True)(*images, seed=seed), eager)
    mapped = tf.data.Dataset.from_tensor_slices(images).batch(99).map(lambda a, b: jigsaw(a, b, seed=seed))
    np.testing.assert_array_equal(next(iter(mapped)), eager)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        jigsaw(create_image_pairs()[0], create_image_pairs(width=6)[1], seed=(1, 2))
    with pytest.raises(ValueError, match="<= 9"):
        jigsaw(*create_image_pairs(), max_blocks=10, seed=(1, 2))
