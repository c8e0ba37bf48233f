"""The table of casts that lets code written for f32 run on bf16 activations.

The dispatcher's fallback (csrc/dispatch/casts.cpp), torch.compile, torch.export and TorchScript all follow it.

| Policy | For an operator that | The operands become f32 if |
|---|---|---|
| f32 | has no sound bf16 kernel on the CPU, forward or backward | any is bf16 |
| promote | refuses mixed dtypes | some are bf16 and some f32 |
| norm | takes bf16 input with f32 parameters, but no other mixture | they are mixed in another way |

An operator's variants share its line. Where an in-place variant is promoted, the operands take the written tensor's
dtype instead. Any other bf16 tensor that is written is replaced by an f32 copy, which is copied back. A `_foreach_`
operator is cast separately at each position of its lists.

Two rules go by the schema. Every `out=` variant is promoted, if it has no line. Another library's operator runs in f32
in a model that `to_mkldnn` gave bf16 weights, unless it writes to a bf16 tensor.

test/test_cast_table.py checks the table against torch's operator database.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BF16_MARK = "_mkldnn_ext_bf16"  # an attribute of each module of a model that to_mkldnn gave bf16 weights


class Cast(NamedTuple):
    policy: str
    keeps_dtype: bool = False  # results go back to bf16 if the first operand had it
    is_layer: bool = False  # f32 input is first rounded if the weight is bf16


F32, PROMOTE = Cast("f32"), Cast("promote")

# Names are ATen's, without overloads. Those after a "|" are Python functions that call the operators before it.
_TABLE = {
    # Our own kernels come first. What they decline runs in f32, because some of oneDNN's bf16 kernels are wrong.
    Cast("f32", keeps_dtype=True, is_layer=True): """
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    """,
    Cast("promote", keeps_dtype=True, is_layer=True): "linear",
    # An operator keeps its dtype if it stands between bf16 layers, or if torch gives bf16 for some of its arguments.
    Cast("promote", keeps_dtype=True): """
        prelu _prelu_kernel
        _native_multi_head_attention _transformer_encoder_layer_fwd | multi_head_attention_forward
    """,
    # torch accepts bf16 for grid_sampler and matrix_exp, but its results are then far off, or NaN.
    Cast("f32", keeps_dtype=True): """
        grid_sampler grid_sampler_2d grid_sampler_3d | grid_sample
        avg_pool3d | local_response_norm lp_pool3d
        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa | interpolate
        linalg_matrix_norm linalg_norm nuclear_norm | norm
        linalg_matrix_exp matrix_exp linalg_matrix_power matrix_power special_i1 special_i1e
        fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask
        _fake_quantize_learnable_per_channel_affine
    """,
    Cast("norm"): """
        batch_norm group_norm instance_norm layer_norm native_batch_norm native_group_norm native_layer_norm
        batch_norm_update_stats _batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit_no_training
    """,
    F32: """
        complex polar istft stft _fft_r2c view_as_complex_copy
        fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_rfft fft_rfft2 fft_rfftn
        fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn

        cholesky cholesky_inverse cholesky_solve det geqrf inverse logdet lu_solve orgqr ormqr pinverse qr slogdet svd
        triangular_solve sparse_sampled_addmm _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex
        linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
        linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve
        linalg_lstsq linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve linalg_matrix_rank linalg_pinv
        linalg_qr linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_tensorinv
        linalg_tensorsolve linalg_vander
        _linalg_svd linalg_svd linalg_svdvals _lu_with_info | lu pca_lowrank svd_lowrank

        special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_erfcx
        special_log_ndtr special_ndtri special_spherical_bessel_j0 special_zeta
        special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1
        special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
        special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
        special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
        special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w special_hermite_polynomial_h
        special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p

        cdist pdist _cdist_forward _pdist_forward histogram histogramdd nanquantile quantile
        ctc_loss _ctc_loss multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward
        binomial _dirichlet_grad _sample_dirichlet _standard_gamma _standard_gamma_grad
        quantize_per_channel quantize_per_tensor quantize_per_tensor_dynamic choose_qparams_optimized
        fused_moving_avg_obs_fake_quant _add_relu _grid_sampler_2d_cpu_fallback
    """,
    PROMOTE: """
        addbmm addmm addmv addr baddbmm bilinear bmm chain_matmul cross dot einsum inner mm mv tensordot vdot
        linalg_cross linalg_matmul linalg_multi_dot linalg_vecdot matmul | __matmul__ __rmatmul__
        hspmm smm sspaddmm _sparse_addmm _sparse_mm _addmm_activation _euclidean_dist _foreach_mm _grouped_mm _trilinear

        conv_tbc convolution _convolution _convolution_mode thnn_conv2d slow_conv3d slow_conv_dilated2d
        slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d
        gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
        scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
        fractional_max_pool2d | fractional_max_pool2d_with_indices
        fractional_max_pool3d | fractional_max_pool3d_with_indices
        embedding_bag _embedding_bag _weight_norm _weight_norm_interface _softmax_backward_data

        binary_cross_entropy huber_loss mse_loss smooth_l1_loss nll_loss nll_loss2d nll_loss_forward nll_loss_nd
        cross_entropy_loss | cross_entropy linear_cross_entropy

        index_add index_copy index_reduce masked_scatter put scatter scatter_add scatter_reduce
        index_put _index_put_impl _unsafe_index_put _unsafe_masked_index_put_accumulate | __setitem__
        allclose isclose heaviside lerp _foreach_lerp cartesian_prod meshgrid _chunk_cat

        c10d::_allgather_base_ c10d::_reduce_scatter_base_
    """,
}

OPERATORS = {  # by qualified name
    variant: cast
    for cast, text in _TABLE.items()
    for line in text.splitlines()
    for name in line.partition("|")[0].split()
    for variant in ([name] if "::" in name else [f"aten::{name}", f"aten::{name}_"])
}
FUNCTIONS = {name.removeprefix("aten::"): cast for name, cast in OPERATORS.items()} | {  # by Python's `__name__`
    name: cast for cast, text in _TABLE.items() for line in text.splitlines() for name in line.partition("|")[2].split()
}


# Dynamo traces the functions below, and TorchScript compiles them.


def common_dtypes(operands: list[Tensor], policy: str, in_place: bool, calls: int) -> list[torch.dtype | None]:
    """The dtype that the operands take, or None if they stay as they are.

    There is one for each of `calls`, which is the length of a `_foreach_` operator's lists, and otherwise 1.
    """
    dtypes: list[torch.dtype | None] = []
    for call in range(calls):
        is_low = [int(t.dtype == torch.bfloat16 and t.is_cpu) for t in operands[call::calls]]
        mixed = any([t.dtype == torch.float32 for t in operands[call::calls]])  # TorchScript's any takes a list
        if sum(is_low) == 0 or (policy != "f32" and not mixed) or (policy == "norm" and sum(is_low[1:]) == 0):
            dtypes.append(None)
        elif policy == "promote" and in_place and is_low[0] == 1:
            dtypes.append(torch.bfloat16)
        else:
            dtypes.append(torch.float32)
    return dtypes


def cast_to(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Only f32 and bf16 are cast."""
    if dtype is None:
        return tensor
    return tensor.to(dtype) if tensor.dtype == torch.float32 or tensor.dtype == torch.bfloat16 else tensor


def layer_input(input: Tensor, weight: Tensor) -> Tensor:
    return cast_to(input, torch.bfloat16) if weight.dtype == torch.bfloat16 else input


def copied_back(original: Tensor, copy: Tensor) -> Tensor:
    """Give `original` what an operator wrote to its cast."""
    if original.dtype != copy.dtype:
        if original.shape != copy.shape:
            original.resize_(copy.shape)
        original.copy_(copy)
    return original
