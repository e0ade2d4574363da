import keras
import numpy as np
import pytest
import tensorflow as tf

from selfjig_tf.training.optimizers import ConvolutionMuon


@pytest.mark.parametrize("compute", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
def test_muon_moves_a_kernel_about_equally_in_every_direction_of_its_gradient(compute):
    gradient = (np.random.default_rng(0).normal(size=(3, 3, 8, 12)) * np.geomspace(1, 30, 12)).astype(np.float32)
    kernel = keras.Variable(np.zeros_like(gradient))
    optimizer = ConvolutionMuon(0.0, compute)
    optimizer.learning_rate = 1.0
    optimizer.apply([tf.constant(gradient)], [kernel])
    step = -kernel.numpy()
    singular_values = np.linalg.svd(step.reshape(-1, 12), compute_uv=False)
    assert singular_values.max() < 2 * singular_values.min()
    assert np.vdot(step, gradient) > 0.6 * np.linalg.norm(step) * np.linalg.norm(gradient)
    assert step.std() == pytest.approx(0.2, rel=0.2)


def test_muon_decays_only_kernels():
    weights = [keras.Variable(np.ones(shape, np.float32)) for shape in [(1, 1, 2, 2), (2, 2), (2,)]]
    optimizer = ConvolutionMuon(0.5, tf.float32)
    optimizer.learning_rate = 0.1
    optimizer.apply([tf.zeros(weight.shape) for weight in weights], weights)
    assert [weight.numpy().mean() for weight in weights] == pytest.approx([0.95, 1, 1])
