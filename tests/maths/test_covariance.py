import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loraga.maths.covariance import Eigenpairs, InputCovariance, OutputCovariance
from loraga.maths.sketches import summaries
from loraga.maths.terms import Lookups, Rows, Whole
from loraga.maths.whitening import Whitener, share_left, variance_along
from tests import oracle
from tests.maths.test_estimators import CPU, decaying_terms, seeds, summed

kinds = st.sampled_from([InputCovariance, OutputCovariance])


def true_covariance(kind, terms):
    rows = torch.cat([t.x * t.dy.norm(dim=1, keepdim=True) if kind.axis else t.dy for t in terms]).double()
    return rows.T @ rows


def held(sketch):
    vectors, values, trace = next(summaries([sketch], CPU))[1]
    return (vectors * values @ vectors.T).double(), float(trace)


@given(seeds, kinds, st.integers(1, 12), st.sampled_from([3, 40]))
def test_it_holds_the_leading_eigenpairs_and_the_trace(seed, kind, count, rows):
    terms = decaying_terms(seed, 100, 80, count, rows)
    (found, trace), true = held(summed(kind, terms)), true_covariance(kind, terms)
    assert trace == pytest.approx(float(true.trace()), rel=1e-5)
    assert (found - true).norm() < 0.003 * true.norm()


@given(seeds, kinds)
def test_two_ranks_sums_add_up(seed, kind):
    terms = decaying_terms(seed, 100, 80, 4, 30)
    first, second = summed(kind, terms[:2]), summed(kind, terms[2:])
    for sketch in (first, second):
        sketch.state = sketch.as_block_of(100, 80, (slice(None), slice(None)), 3)
    first.absorb(second.state)
    (found, trace), true = held(first), 3 * true_covariance(kind, terms)
    assert (found - true).norm() < 0.003 * true.norm() and trace == pytest.approx(
        float(true.trace()), rel=1e-5
    )


def test_terms_without_tokens_of_their_own():
    gradient, dy = torch.randn(6, 70), torch.randn(5, 70)
    oracle.assert_close(
        held(summed(InputCovariance, [Whole(gradient)]))[0].float(), gradient.T @ gradient, 1e-2
    )
    oracle.assert_close(
        held(summed(OutputCovariance, [Whole(gradient.T)]))[0].float(), gradient.T @ gradient, 1e-2
    )
    oracle.assert_close(
        held(summed(OutputCovariance, [Lookups(torch.arange(5), dy, 9)]))[0].float(), dy.T @ dy, 1e-2
    )
    assert summed(InputCovariance, [Lookups(torch.arange(5), dy, 9)]).state == []


@pytest.mark.parametrize("kind", [InputCovariance, OutputCovariance])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_it_is_as_accurate_at_any_scale(kind, scale):
    terms = [Rows(term.x, term.dy * scale) for term in decaying_terms(0, 100, 80, 2, 40)]
    true = true_covariance(kind, terms)
    assert (held(summed(kind, terms))[0] - true).norm() < 0.003 * true.norm()


@pytest.mark.parametrize("width", [16, 64])
def test_rows_that_repeat_as_behind_a_pooling(width):
    torch.manual_seed(0)
    terms = [Rows(dy, dy) for dy in torch.randn(2, 3, width).repeat_interleave(15_000, 1)]
    true = true_covariance(OutputCovariance, terms)
    assert (held(summed(OutputCovariance, terms))[0] - true).norm() < 0.003 * true.norm()


@pytest.mark.parametrize("kind", [InputCovariance, OutputCovariance])
@pytest.mark.parametrize("directions", [1, 2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_many_batches_in_few_directions_as_from_one_prompt(kind, directions, seed):
    torch.manual_seed(seed)
    rows = torch.randn(64) + 0.05 * torch.randn(directions, 64)
    terms = [Rows(rows, rows * torch.randn(directions, 1)) for _ in range(64)]
    true = true_covariance(kind, terms)
    assert (held(summed(kind, terms))[0] - true).norm() < 0.003 * true.norm()


def test_bf16_terms_give_the_same_sums():
    terms = decaying_terms(0, 100, 80, 12, 40)
    found, _ = held(summed(InputCovariance, [Rows(t.x.bfloat16(), t.dy.bfloat16()) for t in terms]))
    true = true_covariance(InputCovariance, terms)
    assert (found - true).norm() < 0.02 * true.norm()


def test_the_whitener_and_its_traces_are_those_of_the_dense_matrices():
    torch.manual_seed(0)
    basis, values = torch.linalg.qr(torch.randn(12, 12)).Q, torch.tensor([99.0, 7, 3] + [1] * 9) * 5
    covariance, pairs, rows = (
        basis * values @ basis.T,
        Eigenpairs(basis[:, :3], values[:3], values.sum()),
        torch.randn(4, 12),
    )
    whitener = Whitener.of(pairs, 1)
    left = whitener(whitener(covariance).T)
    oracle.assert_close(torch.linalg.eigvalsh(left).flip(0), 2 * values / (1 + values / 5), 1e-3)
    assert float(share_left(pairs, whitener)) == pytest.approx(float(left.trace() / values.sum()), rel=1e-4)
    assert float(variance_along(pairs, rows)) == pytest.approx(
        float((rows @ covariance @ rows.T).trace()), rel=1e-4
    )


def test_a_covariance_of_zero_is_not_whitened():
    assert not Whitener.of(Eigenpairs(torch.eye(6)[:, :3], torch.zeros(3), torch.tensor(0.0)), 1).shrink.any()


def test_the_trace_of_unweighted_rows_is_their_squared_norm_and_half_of_the_pairs_are_kept():
    gradient = torch.randn(6, 10)
    pairs = next(summaries([summed(InputCovariance, [Whole(gradient)])], CPU))[1]
    assert float(pairs.trace) == pytest.approx(float(gradient.square().sum())) and len(pairs.values) == 5
