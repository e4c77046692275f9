"""What the OpInfo samples leave unchecked: results that are defined up to signs, strides, and integers."""

import pytest
import torch

from against_eager import EXACT, assert_matches_eager


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(2, 5, 3), (4, 7)], ids=str)
def test_singular_vectors_are_orthonormal_and_rebuild_the_matrix(shape):
    def invariants(x):
        left, values, right = torch.linalg.svd(x, full_matrices=False)
        return values, left * values.unsqueeze(-2) @ right, left.mT @ left, right @ right.mT

    assert_matches_eager(invariants, torch.randn(shape), tolerance=1e-4)


def test_eigenvectors_match_up_to_their_signs():
    def invariants(x):
        values, vectors = torch.linalg.eigh(x + x.mT)
        return values, vectors * vectors[..., :1, :].sign()

    assert_matches_eager(invariants, torch.randn(2, 6, 6), tolerance=1e-4)


@pytest.mark.parametrize("arrange", [torch.clone, torch.t], ids=["contiguous", "transposed"])
def test_gradients_that_reuse_the_factors(arrange, monkeypatch):
    def gradients(x):
        x = x.detach().requires_grad_()
        a = arrange(x)
        losses = torch.linalg.det(a), torch.linalg.slogdet(a)[1], torch.linalg.solve(a, x[0]).sin().sum()
        return torch.stack([torch.autograd.grad(loss, x, retain_graph=True)[0] for loss in losses]).cpu()

    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    x = torch.randn(4, 4) / 3 + torch.eye(4)
    torch.testing.assert_close(gradients(x.to("xla")), gradients(x), rtol=1e-4, atol=1e-4)


def test_products_of_bytes():
    def products(x, y, activations):
        scales = activations[0, :24]
        return torch._int_mm(x, y), torch._weight_int8pack_mm(activations, y.T.contiguous(), scales)

    x, y = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((20, 32), (32, 24)))
    assert_matches_eager(products, x, y, torch.randn(3, 32), tolerance=1e-3)
