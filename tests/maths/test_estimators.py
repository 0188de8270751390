from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.counts import counted
from loraga.maths.covariance import InputCovariance, OutputCovariance
from loraga.maths.estimators import Exact, LongStreaming, RoughStreaming, Streaming
from loraga.maths.lowrank import (
    SWEEPS_FOR_A_BASIS,
    THIN,
    Spectrum,
    basis_of,
    separated,
    square_core,
    svd,
    svd_of_product,
    thin_svd,
    thin_svd_of_product,
    with_fixed_signs,
)
from loraga.maths.sketches import random_basis, settle, summaries
from loraga.maths.terms import Lookups, Rows, Whole
from loraga.recipes.recipe import gradient_rank
from tests import oracle

CPU = torch.device("cpu")
seeds, sides = st.integers(0, 2**31), st.integers(8, 120)


def decaying_terms(seed, d_out, d_in, count, rows):
    torch.manual_seed(seed)
    mixes = [torch.linalg.qr(torch.randn(d, d)).Q * 0.9 ** torch.arange(d)[:, None] for d in (d_in, d_out)]
    return [Rows(*(torch.randn(rows, len(mix)) @ mix for mix in mixes)) for _ in range(count)]


def summed(cls, terms, rank=4):
    estimator = cls(rank=rank, seed=0, offload=False)
    for term in terms:
        estimator.add(term)
    return estimator


def spectrum(estimator):
    return next(summaries([estimator], CPU))[1]


def dense(estimator):
    u, s, v = spectrum(estimator)
    return u * s @ v.T


def true_sum(terms):
    return sum(term.dy.double().T @ term.x.double() for term in terms)


@given(seeds, sides, sides, st.integers(1, 20), st.integers(1, 60))
def test_streaming_captures_what_the_exact_svd_does(seed, d_out, d_in, count, rows):
    terms = decaying_terms(seed, d_out, d_in, count, rows)
    u, _, v = spectrum(summed(Streaming, terms))
    assert oracle.capture(true_sum(terms), v[:, :4].T.double(), u[:, 4:8].double()) >= 0.99


@given(seeds, sides, sides, st.integers(1, 8), st.sampled_from([Exact, Streaming]))
def test_a_sum_that_fits_the_state_is_held_exactly(seed, d_out, d_in, count, cls):
    terms = decaying_terms(seed, d_out, d_in, count, rows=2)
    oracle.assert_close(dense(summed(cls, terms)).double(), true_sum(terms), 1e-4)


@given(seeds, st.sampled_from([Exact, Streaming]))
def test_blocks_add_up_to_the_whole_matrix(seed, cls):
    terms = decaying_terms(seed, 70, 50, count=3, rows=5)
    halves = []
    for rows in (slice(0, 35), slice(35, 70)):
        half = summed(cls, [Rows(term.x, term.dy[:, rows]) for term in terms])
        half.state = half.as_block_of(70, 50, (rows, slice(None)), 1)
        halves.append(half)
    halves[0].absorb(halves[1].state)
    oracle.assert_close(dense(halves[0]).double(), true_sum(terms), 1e-4)


@given(seeds, sides, sides)
def test_every_kind_of_term_is_the_same_matrix(seed, d_out, vocabulary):
    torch.manual_seed(seed)
    ids, dy = torch.randint(vocabulary, (30,)), torch.randn(30, d_out).double()
    one_hot = torch.eye(vocabulary).double()[ids]
    gradient, v, q = dy.T @ one_hot, torch.randn(vocabulary, 3).double(), torch.randn(d_out, 3).double()
    for term in (Rows(one_hot, dy), Lookups(ids, dy, vocabulary), Whole(gradient)):
        assert term.shape == gradient.shape
        oracle.assert_close(
            (term.dense(), term.times(v.T).T, term.transposed_times(q.T).T),
            (gradient, gradient @ v, gradient.T @ q),
        )


@given(seeds, sides, sides, st.integers(1, 8))
def test_the_svd_of_a_product_is_that_of_the_formed_matrix(seed, d_out, d_in, width):
    torch.manual_seed(seed)
    left, right = torch.randn(d_out, width).double(), torch.randn(d_in, width).double()
    u, s, v = svd_of_product(left, right)
    torch.testing.assert_close(s, torch.linalg.svdvals(left @ right.T)[:width])
    torch.testing.assert_close(u * s @ v.T, left @ right.T)


@given(seeds, st.floats(0, 9), st.integers(0, 24), st.integers(-15, 15))
def test_the_thin_svd_is_exact_down_to_fp32_s_rounding(seed, decades, rank, exponent):
    torch.manual_seed(seed)
    left = torch.randn(90, rank) * torch.logspace(0, -decades, rank) @ torch.randn(rank, 24) * 10.0**exponent
    right = torch.linalg.qr(torch.randn(70, 24)).Q * torch.rand(24)
    true = left.double() @ right.double().T
    u, s, v = (part[0].double() for part in thin_svd_of_product(left[None], right[None]))
    oracle.assert_close(s, torch.linalg.svdvals(true)[:24], 1e-6 * float(s[0]))
    oracle.assert_close(u * s @ v.T, true, 1e-6 * float(s[0]))
    kept = gradient_rank(s)
    for vectors in (u[:, :kept], v[:, :kept]):
        oracle.assert_close(vectors.T @ vectors, torch.eye(kept).double(), 1e-4)


@pytest.mark.parametrize("width", [THIN, THIN + 1])
def test_a_matrix_is_decomposed_alike_on_either_side_of_thin(width):
    torch.manual_seed(0)
    left, right = torch.randn(2, 400, width) / 20
    core = square_core(left)
    oracle.assert_close(core.T @ core, left.T @ left)
    for (u, s, v), true in ((thin_svd(left), left), (thin_svd_of_product(left, right), left @ right.T)):
        oracle.assert_close(s, torch.linalg.svdvals(true)[:width])
        oracle.assert_close(u * s @ v.T, true)


@given(seeds, st.floats(0, 8), st.integers(-30, 30))
def test_the_quick_basis_is_orthonormal_however_dependent_the_columns(seed, decades, exponent):
    torch.manual_seed(seed)
    columns = torch.randn(200, 40) * torch.logspace(0, -decades, 40) @ torch.randn(40, 40)
    basis = basis_of(columns.T.double() * 10.0**exponent, random_basis(40, 200, 0, CPU))[0].T.float()
    lengths = torch.linalg.svdvals(basis)
    # It is orthonormal as far as fp32 can tell the columns apart, and beyond that it still has full rank.
    apart = torch.linalg.svdvals(columns / columns.norm(dim=0)) > 1e-4
    oracle.assert_close(lengths[apart], torch.ones(int(apart.sum())), 1e-4)
    assert lengths[-1] > 1e-2
    assert (basis @ (basis.T @ columns) - columns).norm() < 1e-4 * columns.norm()


@given(seeds, st.integers(0, 40), st.integers(0, 40))
def test_the_quick_basis_gives_the_rows_coordinates_even_if_some_are_zero(seed, rank, zeros):
    torch.manual_seed(seed)
    rows = (torch.randn(40, rank) @ torch.randn(rank, 200)).double()
    rows[:zeros] = 0
    basis, in_basis = basis_of(rows.clone(), random_basis(40, 200, 0, CPU))
    assert (in_basis - basis @ rows.T).norm() <= 1e-7 * rows.norm()


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_streaming_is_as_accurate_at_any_scale(scale):
    terms = decaying_terms(0, 80, 60, count=10, rows=30)
    u, _, v = spectrum(summed(Streaming, [Rows(term.x, term.dy * scale) for term in terms]))
    assert oracle.capture(true_sum(terms), v[:, :4].T.double(), u[:, 4:8].double()) >= 0.9999


@pytest.mark.parametrize("cls", [Streaming, RoughStreaming])
def test_later_terms_are_followed_without_a_second_iteration(cls):
    """The early terms are zero, so the whole sum comes by way of the stacked algebra."""
    terms = decaying_terms(0, 90, 70, count=30, rows=20)
    zeros = [Rows(term.x, 0 * term.dy) for term in terms[:8]]
    least = torch.linalg.svdvals(true_sum(terms))[32:].norm()  # what the best state of this width misses
    for dtype, rounding in ((torch.float32, 0), (torch.bfloat16, 0.02 * true_sum(terms).norm())):
        found = dense(summed(cls, [Rows(term.x.to(dtype), term.dy.to(dtype)) for term in zeros + terms]))
        assert (found - true_sum(terms)).norm() < 3 * least + rounding


def test_a_token_that_first_comes_late_is_still_seen():
    torch.manual_seed(0)
    terms = [Lookups(torch.arange(40), torch.randn(40, 50), 90) for _ in range(9)]
    terms.append(Lookups(torch.tensor([77]), 100 * torch.randn(1, 50), 90))
    least = torch.linalg.svdvals(sum(term.dense() for term in terms))[32]  # the most that need be dropped
    assert (dense(summed(Streaming, terms))[:, 77] - terms[-1].dy[0]).norm() < least


def test_fp16_is_widened_since_its_sums_would_overflow_and_bf16_is_not():
    rows, ones = torch.full((4, 3), 200.0), torch.ones(1, 3)
    assert Rows(rows.half(), rows.half()).times(ones).unique().item() == 4 * 3 * 200**2
    assert Rows(rows, rows.bfloat16()).times(ones).dtype == torch.bfloat16


@given(seeds)
def test_fixed_signs_do_not_depend_on_the_svd_s_own(seed):
    torch.manual_seed(seed)
    u, s, v = svd(matrix := torch.randn(9, 7))
    fixed = with_fixed_signs(Spectrum(-u, s, -v))
    assert torch.equal(fixed.v, with_fixed_signs(Spectrum(u, s, v)).v)
    oracle.assert_close(fixed.u * s @ fixed.v.T, matrix)


@pytest.mark.parametrize("cls", [Exact, Streaming])
def test_a_block_is_scaled_by_its_factor(cls):
    terms = decaying_terms(0, 30, 20, count=2, rows=3)
    estimator = summed(cls, terms)
    estimator.state = estimator.as_block_of(30, 20, (slice(None), slice(None)), 3)
    oracle.assert_close(dense(estimator).double(), 3 * true_sum(terms), 1e-4)


@pytest.mark.parametrize(("rank", "width"), [(8, 40), (64, 160), (512, 300)])
def test_the_state_is_as_wide_as_the_manual_says(rank, width):
    assert Streaming.state_shapes(400, 300, rank) == [(width, 400), (width, 300)]


@pytest.mark.parametrize("cls", [Streaming, RoughStreaming, InputCovariance, OutputCovariance])
def test_adding_a_term_neither_factorises_nor_waits(cls):
    lookups = Lookups(torch.arange(4), torch.randn(4, 50), 40)
    estimator = summed(cls, [])
    for term in [*decaying_terms(0, 50, 40, count=10, rows=4), lookups]:
        counts = counted(partial(estimator.add, term))
        assert counts["factorisations"] == counts["waits"] == 0
        assert not estimator.pending or counted(partial(settle, [estimator]))["factorisations"] > 0


@pytest.mark.parametrize(("cls", "early"), [(Streaming, 8), (RoughStreaming, 1), (LongStreaming, 0)])
def test_only_the_early_terms_are_iterated_twice(cls, early):
    estimator, swept = summed(cls, []), []
    for term in decaying_terms(0, 50, 40, count=10, rows=4):
        swept.append(counted(partial(estimator.add, term))["solves"] > 0)
        settle([estimator])
    assert swept == [True] * early + [False] * (10 - early)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 4])
def test_small_singular_vectors_are_found_beside_far_larger_ones(dtype, count):
    """A second iteration cubes the spectrum, so too few sweeps would lose these in the rounding."""
    torch.manual_seed(0)
    lengths = 0.97 ** torch.arange(150.0) * torch.tensor([60, 15, 5] + [1] * 147)
    mixes = [torch.linalg.qr(torch.randn(150, 150)).Q * lengths[:, None] for _ in "xy"]
    terms = [Rows(*((torch.randn(100, 150) @ mix).to(dtype) for mix in mixes)) for _ in range(count)]
    u, s, _ = svd(true_sum(terms))
    assert s[0] > 400 * s[15]
    assert oracle.overlap(spectrum(summed(Streaming, terms, rank=8)).u[:, 8:16].double(), u[:, 8:16]) > 0.99


@given(seeds, st.integers(0, 5), st.integers(0, 5), st.integers(-12, 12), st.integers(1, 8))
def test_a_sum_with_few_live_features_is_held_exactly(seed, inputs, outputs, exponent, count):
    """Its columns cancel to exact zeros in the sweeps, or to rounding that has nowhere to turn."""
    torch.manual_seed(seed)
    live = torch.arange(60) < inputs, (torch.arange(50) < outputs) * 10.0**exponent
    terms = [Rows(*(torch.randn(9, len(mask)) * mask for mask in live)) for _ in range(count)]
    true = true_sum(terms)
    assert (dense(summed(Streaming, terms)) - true).norm() <= 1e-4 * true.norm()


@given(seeds, st.floats(0, 4), st.integers(-25, 15))
def test_separated_rows_are_orthonormal_and_span_the_same(seed, decades, exponent):
    torch.manual_seed(seed)
    u, v = (torch.linalg.qr(torch.randn(length, 40)).Q for length in (200, 40))
    found = separated(v.T * torch.logspace(0, -decades, 40) @ u.T * 10.0**exponent, 2 * SWEEPS_FOR_A_BASIS).T
    oracle.assert_close(found.T @ found, torch.eye(40), 1e-4)
    assert oracle.overlap(found, u) > 0.9999


def test_the_state_is_on_the_term_s_device_unless_it_is_offloaded():
    meta = torch.device("meta")
    for offload, device in (False, meta), (True, CPU):
        estimator = Streaming(rank=2, seed=0, offload=offload)
        estimator.state = estimator.zero_state(9, 9, meta)
        assert estimator.state[0].device == estimator.zero_state(9, 9)[0].device == device
