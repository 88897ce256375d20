import copy

import pytest
import torch
from torch import nn

import costmodel
from tests.integrations.test_torch_compile import QUICK


@pytest.mark.filterwarnings("error:costmodel leaves")
def test_a_bfloat16_network_runs_on_our_cpu_kernels():
    torch._dynamo.reset()
    torch.manual_seed(0)
    costmodel.compile_summary(clear=True)
    network = nn.Sequential(nn.LayerNorm(72), nn.Linear(72, 100), nn.SiLU()).eval().bfloat16()
    compiled = torch.compile(network, backend="costmodel", options=QUICK)
    x = torch.randn(2, 72).bfloat16()
    with torch.no_grad():
        compiled(torch.randn_like(x))
        got = compiled(x)
        expected = copy.deepcopy(network).float()(x.float())
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.float(), expected, atol=0.01, rtol=0.01)
    assert costmodel.compile_summary()["flops_share"].tolist() == [1]
