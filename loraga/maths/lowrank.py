"""Bases and singular value decompositions. All but `separated` take one matrix or a stack of them."""

from typing import NamedTuple

import torch
from torch import Tensor

# For `basis_of`, in fp64: above the Gram matrix's rounding, and far below fp32's.
BASIS_SHIFT = 1e-13
BASIS_NUDGE = 2e-8
# Each lifts a small singular value by half, so that noise cannot be lifted more than five times.
EVENING_STEPS = 4
# For `separated`: after this many, a projection onto the rows is as exact as fp32 allows.
SWEEPS_FOR_A_BASIS = 8
# Up to this many columns, a Gram matrix is small enough to leave to the host.
THIN = 256


class Spectrum(NamedTuple):
    """`u · diag(s) · vᵀ`, with `u` [d_out, k], `s` [k] falling, and `v` [d_in, k]."""

    u: Tensor
    s: Tensor
    v: Tensor

    def leading(self, count: int) -> "Spectrum":
        return Spectrum(self.u[..., :count], self.s[..., :count], self.v[..., :count])


def host_zeros(*shape: int) -> Tensor:
    """In fp32, whatever the caller has made torch's default dtype or device."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def orthonormal(columns: Tensor) -> Tensor:
    """An orthonormal basis for [d, k] columns, k <= d. It stays orthonormal if they are dependent."""
    return torch.linalg.qr(columns).Q


def in_double(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # Apple's GPUs have no fp64


def orthonormaliser(gram: Tensor, shift: float) -> Tensor:
    """The triangle that makes columns with this Gram matrix orthonormal: a shifted Cholesky QR.

    A direction that has less than `shift` of the unit columns' energy comes out short, and not as amplified
    rounding. The shift also means that the factorisation cannot fail, so the host need not wait to check.
    """
    scale = _inverse_lengths(gram.diagonal(dim1=-2, dim2=-1))
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    shifted = gram * scale[..., :, None] * scale[..., None, :] + shift * identity
    triangle = torch.linalg.cholesky_ex(shifted, upper=True).L
    return scale[..., :, None] * torch.linalg.solve_triangular(triangle, identity, upper=True)


def shifted_inverse(gram: Tensor, shift: float) -> Tensor:
    """Of a Gram matrix, but for the directions below `shift`. One Newton step takes the shift's bias out of
    the others, since a running sum would compound it from batch to batch."""
    triangle = orthonormaliser(gram, shift)
    inverse = triangle @ triangle.mT
    return 2 * inverse - triangle @ (triangle.mT @ gram @ triangle) @ triangle.mT


def basis_of(rows: Tensor, random: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis for fp64 rows, and `basis · rowsᵀ`. It overwrites the rows.

    Where they are dependent it is filled up with short rows from `random`, so that a subspace iteration can
    still find new directions.
    """
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    is_nonzero = lengths > 0
    rows.addcmul_(random.to(rows), (BASIS_NUDGE * lengths).where(is_nonzero, 1))
    gram = rows @ rows.mT
    mixer = orthonormaliser(gram, BASIS_SHIFT).mT
    return mixer @ rows, mixer @ gram * is_nonzero.mT


def separated(rows: Tensor, sweeps: int) -> Tensor:
    """Overwrites [k, d] rows with unit ones of the same span, nearer orthogonal with each sweep. For use in a
    hook, where one layer's factorisation would be a slow call of its own.

    A sweep projects out of each row the ones before it, one after another, as Kaczmarz's method does.
    That is one solve with the Gram matrix's upper half. A projection only shortens, so it cannot blow up.
    """
    tiny = torch.finfo(rows.dtype).tiny
    floor = rows.new_full(rows.shape[:1], tiny).diag()  # so that a zero row stays zero
    columns = rows.T
    for _ in range(sweeps):
        gram = torch.addmm(floor, rows, columns)
        torch.linalg.solve_triangular(gram, columns, upper=True, left=False, out=columns)
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=tiny**0.5))


def evened(rows: Tensor) -> Tensor:
    """[r, d] rows with the same singular vectors and the same norm, and singular values nearer each other.

    Newton-Schulz steps on the [r, r] Gram matrix, so there is no factorisation, and nothing to wait for.
    """
    tiny = torch.finfo(rows.dtype).tiny
    gram = rows @ rows.mT
    gram = gram / _trace(gram).clamp(min=tiny)
    mixer = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    lifted = 1.5 * mixer
    for _ in range(EVENING_STEPS):
        step = lifted.sub(gram, alpha=0.5)
        mixer, gram = step @ mixer, step @ gram @ step
    return (mixer * _trace(gram).clamp(min=tiny).rsqrt()) @ rows


def _trace(square: Tensor) -> Tensor:
    return square.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


def _inverse_lengths(squares: Tensor) -> Tensor:
    return squares.rsqrt().nan_to_num_(nan=torch.nan, posinf=0)


def svd(matrix: Tensor) -> Spectrum:
    if matrix.shape[-2] < matrix.shape[-1]:  # LAPACK is up to three times as fast on a tall one
        return Spectrum(*reversed(svd(matrix.mT)))
    # CUDA's default is Jacobi's method, which is less exact.
    driver = "gesvd" if matrix.is_cuda and torch.version.cuda else None
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False, driver=driver)
    return Spectrum(u, s, vh.mT)


def svd_of_product(left: Tensor, right: Tensor) -> Spectrum:
    """The SVD of `left · rightᵀ`, from [d_out, k] and [d_in, k], without forming it."""
    left_basis, left_core = torch.linalg.qr(left)
    right_basis, right_core = torch.linalg.qr(right)
    u, s, v = svd(left_core @ right_core.mT)
    return Spectrum(left_basis @ u, s, right_basis @ v)


def falling_eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors and the values of a small matrix that is positive but for rounding. The host finds them."""
    values, vectors = torch.linalg.eigh(symmetric.cpu().double())
    return vectors.flip(-1).to(symmetric), values.flip(-1).clamp(min=0).to(symmetric)


def square_core(columns: Tensor) -> Tensor:
    """A [k, k] matrix with the singular values and the right vectors of fp32 [d, k] columns."""
    if columns.shape[-1] > THIN:
        return torch.linalg.qr(columns, mode="r").R
    rows = in_double(columns.mT)
    v, squares = falling_eigenpairs(rows @ rows.mT)
    return (v * squares.sqrt()[..., None, :]).mT.to(columns)


def thin_svd(columns: Tensor) -> Spectrum:
    """Of fp32 [d, k] columns, from their Gram matrix in fp64. That takes two products for a whole stack,
    where an SVD would take the matrices one by one. Where `s` is rounding noise, `u` is not orthonormal."""
    if columns.shape[-1] > THIN:
        return svd(columns)
    rows = in_double(columns.mT)
    v, squares = falling_eigenpairs(rows @ rows.mT)
    lengths = _inverse_lengths(squares + torch.finfo(squares.dtype).eps * squares[..., :1])
    u = ((v * lengths[..., None, :]).mT @ rows).mT
    return Spectrum(*(part.to(columns) for part in (u, squares.sqrt(), v)))


def thin_svd_of_product(left: Tensor, right: Tensor) -> Spectrum:
    """As `svd_of_product`, but where `s` is rounding noise the vectors are not orthonormal."""
    if left.shape[-1] > THIN:
        return svd_of_product(left, right)
    basis, lengths, turn = thin_svd(left)
    v, s, core = thin_svd(((turn * lengths[..., None, :]).mT @ right.mT).mT)
    return Spectrum(basis @ core, s, v)


def with_fixed_signs(spectrum: Spectrum) -> Spectrum:
    """Make the largest entry of each right vector positive, since an SVD's own signs are arbitrary."""
    u, s, v = spectrum
    signs = v.gather(-2, v.abs().argmax(-2, keepdim=True)).sign()
    return Spectrum(u * signs, s, v * signs)
