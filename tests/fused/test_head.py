"""The library's head against the reference's softmax and the plain form of each draw."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import Rows
from tests.fused.running import INSTRUCTION_SETS, LONGEST, shaped
from txl_export import CheckError, Distribution, InputError, Model, Sampler
from txl_export.backends.cpu.backend import FusedBackend


@functools.cache
def model_of(shape="odd", instruction_set=None):
    bundle = shaped(shape)[0]
    return Model(bundle, FusedBackend(bundle, 2, None, instruction_set))


def after(model, prompt):
    stream = model.stream()
    stream.feed(prompt)
    return stream.next_token()


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_losses_and_distributions_are_the_references(instruction_set):
    backend, softmax = model_of("odd", instruction_set).backend, shaped("odd")[1].model().softmax
    ids, targets = np.random.default_rng(0).integers(2300, size=(2, 40, LONGEST))
    targets[0, :6] = 0, 1099, 1100, 1199, 1200, 2299
    prediction = Rows(backend, len(ids)).step(ids, targets=targets)
    hidden = torch.tensor(prediction.hidden())
    np.testing.assert_allclose(
        prediction.nll(), softmax.nll(hidden, torch.tensor(targets)), atol=1e-4
    )
    np.testing.assert_allclose(
        prediction.log_probs(1, slice(None)), softmax.log_probs(hidden[1]), atol=1e-4
    )


@pytest.mark.parametrize("shape", ["odd", "paper"])
@given(
    token=st.integers(0, 49),
    temperature=st.sampled_from([0, 0.3, 1, 1.0, 2.5]),
    top_k=st.sampled_from([0, 0, 1, 7, 1500, 10**6]),
    top_p=st.sampled_from([1, 1, 1e-9, 0.5, 0.95]),
)
def test_a_seed_draws_what_the_plain_form_draws(shape, token, temperature, top_k, top_p):
    native = after(model_of(shape), [3, token])
    plain = Distribution.of(native.log_probs(), native.clusters)
    draws = [
        [sampler.sample(distribution) for _ in range(20)]
        for distribution in (native, plain)
        for sampler in [Sampler(temperature, top_k, top_p, seed=token)]
    ]
    assert draws[0] == draws[1]


@pytest.mark.parametrize("k", [1, 2, 70, 1150, 2300, 5000])
def test_the_top_tokens_are_those_of_the_whole_distribution(k):
    distribution = after(model_of(), [5, 2000])
    ids, log_probs = distribution.top(k)
    whole = distribution.log_probs()
    np.testing.assert_array_equal(ids, np.argsort(-whole, kind="stable")[:k])
    np.testing.assert_array_equal(log_probs, whole[ids])


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
def test_a_nan_is_an_error_and_never_a_token(settings):
    prediction = Rows(model_of().backend).step([[1]])
    prediction.hidden()[:] = np.nan
    with pytest.raises(CheckError, match="not finite"):
        Sampler(**settings).sample(prediction.next_token(0))


def test_a_bundle_without_a_head_says_so():
    prediction = Rows(model_of("xlnet").backend).step([[1]], targets=[[2]])
    for question in prediction.nll, lambda: prediction.next_token(0):
        with pytest.raises(InputError, match="no vocabulary head"):
            question()
