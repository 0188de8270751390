"""Singular value decompositions of whole and of factored matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

# A bound on the trace of the inverse Gram matrix of the unit columns, by which rounding errors grow.
MOST_ERROR_GROWTH = 1e3


class Spectrum(NamedTuple):
    """`u · diag(s) · vᵀ`, with `u` [d_out, k], `s` [k] falling, and `v` [d_in, k]."""

    u: Tensor
    s: Tensor
    v: Tensor

    def leading(self, count: int) -> "Spectrum":
        return Spectrum(self.u[:, :count], self.s[:count], self.v[:, :count])


def orthonormal(columns: Tensor) -> Tensor:
    """An orthonormal basis for [d, k] columns, k <= d. It stays orthonormal if they are dependent."""
    return torch.linalg.qr(columns).Q


def nearly_orthonormal(columns: Tensor) -> Tensor:
    """The same to about 1e-5, in half the time: a Cholesky QR, where the columns are independent enough.

    Judging that would make an accelerator wait for the host, so there it is always a plain QR.
    """
    if columns.is_cpu:
        gram = columns.T @ columns
        triangle, failed = torch.linalg.cholesky_ex(gram, upper=True)
        if not failed:
            inverse = torch.linalg.solve_triangular(triangle, torch.eye(len(gram)).to(gram), upper=True)
            if inverse.square().sum(1) @ gram.diagonal() < MOST_ERROR_GROWTH:
                return columns @ inverse
    return orthonormal(columns)


def svd(matrix: Tensor) -> Spectrum:
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
    return Spectrum(u, s, vh.T)


def svd_of_product(left: Tensor, right: Tensor) -> Spectrum:
    """The SVD of `left · rightᵀ`, from [d_out, k] and [d_in, k], without forming it."""
    left_basis, left_core = torch.linalg.qr(left)
    right_basis, right_core = torch.linalg.qr(right)
    u, s, v = svd(left_core @ right_core.T)
    return Spectrum(left_basis @ u, s, right_basis @ v)


def with_fixed_signs(spectrum: Spectrum) -> Spectrum:
    """Make the largest entry of each right vector positive, since an SVD's own signs are arbitrary."""
    u, s, v = spectrum
    signs = v.gather(0, v.abs().argmax(0, keepdim=True)).sign()
    return Spectrum(u * signs, s, v * signs)
