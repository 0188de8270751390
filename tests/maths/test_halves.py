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


@given(st.integers(0, 2**31), layouts)
def test_either_form_gives_its_halves_back(seed, layout):
    torch.manual_seed(seed)
    a0, b0 = (torch.linalg.qr(torch.randn(layout.blocks, d, 3)).Q for d in (9, 8))
    frozen = {"A": layout.pack("A", a0.mT, (0, 9)), "B": layout.pack("B", b0, (8 * layout.groups, 0))}
    halves = {side: (half + torch.randn_like(half), half) for side, half in frozen.items()}
    for join, unrounded, error in (
        (layout.exact_form, {}, 0),
        (layout.difference_form, {}, 1e-6),
        (layout.difference_form, {"A": halves["A"][0], "B": frozen["B"]}, 0),
        (layout.difference_form, frozen | {"B": halves["B"][0]}, 1e-6),  # not what it was made from
        (layout.difference_form, {"A": torch.ones(2, 2)}, 1e-6),
    ):
        found = layout.halves_of({side: join(side, *pair) for side, pair in halves.items()}, unrounded)
        torch.testing.assert_close(found, halves, atol=error, rtol=0)
    assert (
        layout.halves_of({side: layout.exact_form(side, t, t) for side, (t, _) in halves.items()}, {}) is None
    )


@given(layouts)
def test_stacked_rows_are_each_block_s_own(layout):
    for side, shape in (("A", (layout.blocks * 2, 3, 2)), ("B", (layout.groups * 5, layout.experts * 2, 1))):
        stack = torch.randn(3, *shape)
        rows, blocks = layout.as_rows(side, stack), torch.cat([layout.unpack(side, each) for each in stack])
        assert torch.equal(rows, blocks if side == "A" else blocks.mT)
        assert torch.equal(layout.from_rows(side, rows, shape), stack)
