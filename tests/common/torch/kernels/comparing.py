import torch


def assert_near(ours, plain, inputs, rel):
    """Compare values and gradients with those of `plain` in float64, relative to their norms."""
    got, expected = ours(*inputs), plain(*(x.double() for x in inputs))
    pull = torch.randn_like(got)
    for x, y in zip(*((z, *torch.autograd.grad(z, inputs, pull.to(z.dtype))) for z in (got, expected)), strict=True):
        assert (x - y).norm() <= rel * y.norm()
