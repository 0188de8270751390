import torch
from hypothesis import given
from hypothesis import strategies as st

from loraga.maths.halves import Layout

layouts = st.sampled_from([Layout(), Layout(experts=3), Layout(groups=2)])


@given(st.integers(0, 2**31), layouts, st.integers(1, 5))
def test_both_joins_give_the_trained_product_less_the_frozen_one(seed, layout, rank):
    torch.manual_seed(seed)
    a, a0 = torch.randn(2, layout.blocks, rank, 7).double()
    b, b0 = torch.randn(2, layout.blocks, 6, rank).double()
    packed_a = [layout.pack("A", each, (0, 7)) for each in (a, a0)]
    packed_b = [layout.pack("B", each, (6 * layout.groups, 0)) for each in (b, b0)]
    for join in (layout.exact_form, layout.difference_form):
        product = layout.unpack("B", join("B", *packed_b)) @ layout.unpack("A", join("A", *packed_a))
        torch.testing.assert_close(product, b @ a - b0 @ a0)
    for side, halves in (("A", packed_a), ("B", packed_b)):
        assert all(map(torch.equal, layout.split_exact(side, layout.exact_form(side, *halves)), halves))


@given(st.integers(0, 2**31), st.integers(2, 8))
def test_a_frozen_half_is_told_from_half_of_a_trained_lora(seed, rank):
    torch.manual_seed(seed)
    a, b = torch.randn(rank, 40), torch.randn(30, rank)
    a0, b0 = 1.7 * torch.linalg.qr(a.T).Q.T, 1.7 * torch.linalg.qr(b).Q
    assert Layout().is_frozen_half(a0.bfloat16(), b0.bfloat16())
    assert not Layout().is_frozen_half(a, b)
    assert not Layout().is_frozen_half(a0, 0 * b0)
