"""CUDA's autocast, which PyTorch applies only to tensors that are on a GPU.

The lists follow `aten/src/ATen/autocast_mode.h`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

TO_LOWER_PRECISION = frozenset(
    """conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention""".split()  # noqa: SIM905
)
TO_FLOAT32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity nll_loss nll_loss2d kl_div
    l1_loss smooth_l1_loss huber_loss mse_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa""".split()  # noqa: SIM905
)
# These read their input as it is, and write float32.
FLOAT32_RESULT = frozenset(
    {"prod", "softmax", "log_softmax", "cumprod", "cumsum", "linalg_vector_norm", "linalg_matrix_norm", "sum"}
)
TO_WIDEST = frozenset(
    {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put", "tensordot"}
)
CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def operand_dtype(operator: str, tensors: Sequence[torch.Tensor], lower: torch.dtype) -> torch.dtype | None:
    """The dtype to which autocast converts the operator's floating-point operands, if it converts them."""
    if operator in TO_LOWER_PRECISION:
        return lower
    if operator in TO_FLOAT32:
        return torch.float32
    if operator in TO_WIDEST:
        return torch.float32 if any(tensor.dtype == torch.float32 for tensor in tensors) else lower
    return None


@contextmanager
def cuda_autocast(lower: torch.dtype | None) -> Iterator[None]:
    """Sets PyTorch's own flags for CUDA, so that a module can read them, or turn autocast off for a part of itself."""
    enabled_before = torch.is_autocast_enabled("cuda")
    dtype_before = torch.get_autocast_dtype("cuda")
    initialise = torch.autocast.__init__

    def initialise_as_on_a_gpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        # Modules pass `x.device.type`, and PyTorch refuses "meta".
        initialise(self, "cuda" if device_type == "meta" else device_type, *args, **kwargs)

    torch.set_autocast_enabled("cuda", lower is not None)
    torch.set_autocast_dtype("cuda", lower or dtype_before)
    try:
        with mock.patch.object(torch.autocast, "__init__", initialise_as_on_a_gpu):
            yield
    finally:
        torch.set_autocast_enabled("cuda", enabled_before)
        torch.set_autocast_dtype("cuda", dtype_before)
