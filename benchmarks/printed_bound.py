"""The Modular GP paper's module-driven bound, as its appendix prints it (equations 8 and 12)."""

import gpflow
import numpy as np
import tensorflow as tf


def printed_bound(sources):
    """The bound as a function of the meta-GP, less the constant `Σ L*_k`.

    :param sources: unwhitened zero-mean SVGPs of one size. They are batched and inverted here, so
        that a step of the optimiser pays for neither.
    """
    Z = np.stack([model.inducing_variable.Z for model in sources])
    mu = np.stack([model.q_mu for model in sources])
    roots = np.concatenate([model.q_sqrt for model in sources])
    jitter = gpflow.default_jitter() * np.eye(Z.shape[1])
    K = np.stack([model.kernel(own) + jitter for model, own in zip(sources, Z)])
    log_q, log_p = (
        _expected_log_normal(mu, roots @ roots.swapaxes(1, 2)),
        _expected_log_normal(0, K),
    )

    def bound(meta):
        m_C, S_C = meta.predict_f(tf.constant(Z), full_cov=True)
        return log_q(m_C, S_C[:, 0]) - log_p(m_C, S_C[:, 0]) - meta.prior_kl()

    return bound


def _expected_log_normal(mean, covariance):
    precision, log_det = np.linalg.inv(covariance), np.linalg.slogdet(2 * np.pi * covariance)[1]

    def expectation(m_C, S_C):
        second_moment = S_C + tf.matmul(m_C - mean, m_C - mean, transpose_b=True)
        return -0.5 * (tf.reduce_sum(second_moment * precision) + log_det.sum())

    return expectation
