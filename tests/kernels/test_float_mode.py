import kvpass.kernels.cpu._native as native
import pytest
import torch

from ops import plain_step, run


@pytest.mark.parametrize("variant", native.supported_variants())
@pytest.mark.parametrize("threads", [1, 3])
def test_every_thread_flushes_denormals_but_only_while_it_runs_kernels(variant, threads):
    x, y = torch.full((24, 5), 2.0**-100), torch.full((24, 5), 2.0**-30)
    assert not run(variant, "arithmetic", 5, plain_step(24), threads, x=x, y=y, operation="mul").any()
    assert (x * y).all()
