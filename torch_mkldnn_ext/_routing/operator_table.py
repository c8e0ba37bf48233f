"""All that is known of an operator stands on its line. One that has none runs as stock does.

Names are ATen's unless they have a namespace, and are without overloads. A line also covers the in-place variant, and
an image operator's reading covers its backward. The extension receives the table at import; csrc/dispatch/ follows it.
"""

from typing import Any, Literal, NamedTuple

from .casts import CONVOLUTION, F32, F32_KEPT, LINEAR, NORM, PROMOTE, PROMOTE_KEPT, Cast


class Line(NamedTuple):
    # Routes (csrc/dispatch/routes.h), in the order in which they are asked, and the overloads that have them.
    routes: str = ""
    overloads: tuple[str, ...] = ("",)
    rank: int = 0  # of the spatial dimensions, for routes and for an image reading
    needs_mkldnn_input: bool = False  # compiled code calls it with dense input, and then owns the result's memory
    routes_inside: bool = False  # a composite whose own operators are routed

    # A capture (csrc/dispatch/capture.h); True for the one with the operator's name.
    capture: str | bool = False
    reported: str = ""  # its name in report() and verify(), if that is not the operator's without "_backward"
    uninitialized: bool = False  # its result may hold any values, so verify() has nothing to check
    promotes: bool = False  # its operands may differ in dtype
    # Which strides a pointwise result takes.
    #   declared, swapped        those of torch's iterator, where the first or the second operand wins if they differ
    #   like_first, like_second  exactly those of that operand
    order: Literal["", "declared", "swapped", "like_first", "like_second", "contiguous"] = ""

    # How torch's own kernel can run on the buffers behind lazy tensors. The default follows torch's `pointwise` tag.
    #   materializes  it cannot
    #   passes        it reads no memory itself: a view, a factory, or a composite of other operators
    #   captured      it cannot, but the capture is asked first
    #   pointwise     it works in any order
    #   copies        the same, and its result has the order that a memory format asks for
    #   reduces       it works in any order, and its results are contiguous
    #   rows          it wants contiguous operands, and its results are contiguous
    #   image         it has a channels-last kernel, and gives contiguous results for contiguous operands
    reading: Literal["", "materializes", "passes", "captured", "pointwise", "copies", "reduces", "rows", "image"] = ""

    # What it does on an MKLDNN tensor. The default is dense: unwrap, run, wrap.
    #   identity  it is about the tensor object and not its values
    #   refused   it exposes strides or storage
    #   view      it succeeds whatever the strides
    kind: Literal["", "dense", "identity", "refused", "detach", "detach_in_place", "to_dense", "to_mkldnn", "view"] = ""
    substitute: str = ""  # runs in its place there
    layout_follows: str = ""  # for each result, the number of the argument whose layout it takes
    returns_view: bool = False  # although its schema does not say so

    cast: Cast | None = None
    functions: str = ""  # Python functions that call it, and need the same cast when they are traced
    densifies: bool = False  # sparse operands and gradients
    updates: bool = False  # optimizers and moving averages use it, so it is watched for updates that vanish in bf16
    needs_contiguous: bool = False  # torch's kernel fails on channels-last memory


_LINES = {
    # Routes
    "adaptive_avg_pool1d": Line(routes="adaptive_average_pool", rank=1, reading="passes", densifies=True),
    "adaptive_avg_pool2d": Line(routes="mean adaptive_average_pool", rank=2, reading="image", densifies=True),
    "adaptive_avg_pool3d": Line(routes="adaptive_average_pool", rank=3, densifies=True),
    "avg_pool1d": Line(routes="average_pool", rank=1, reading="passes", densifies=True),
    "avg_pool2d": Line(routes="average_pool", rank=2, reading="image", densifies=True),
    "avg_pool3d": Line(
        routes="average_pool", rank=3, cast=F32_KEPT, functions="local_response_norm lp_pool3d", densifies=True
    ),
    "baddbmm": Line(routes="batched_product", cast=PROMOTE),
    "batch_norm": Line(routes="batch_norm", cast=NORM, densifies=True),
    "bmm": Line(routes="batched_product", reading="reduces", cast=PROMOTE),
    "col2im": Line(routes="fold"),
    "conv1d": Line(routes="convolution", overloads=("", "padding"), rank=1, cast=CONVOLUTION, densifies=True),
    "conv2d": Line(routes="convolution", overloads=("", "padding"), rank=2, cast=CONVOLUTION, densifies=True),
    "conv3d": Line(routes="convolution", overloads=("", "padding"), rank=3, cast=CONVOLUTION, densifies=True),
    "conv_transpose1d": Line(routes="convolution", rank=1, cast=CONVOLUTION, densifies=True),
    "conv_transpose2d": Line(routes="convolution", overloads=("input",), rank=2, cast=CONVOLUTION, densifies=True),
    "conv_transpose3d": Line(routes="convolution", overloads=("input",), rank=3, cast=CONVOLUTION, densifies=True),
    "_convolution convolution": Line(routes="convolution", cast=PROMOTE, needs_mkldnn_input=True),
    "cross_entropy_loss": Line(
        routes="cross_entropy", reading="passes", cast=PROMOTE, functions="cross_entropy linear_cross_entropy"
    ),
    "div": Line(
        routes="rescale", overloads=("Tensor",), reading="pointwise", capture=True, order="declared", promotes=True
    ),
    "dropout": Line(routes="dropout", reading="passes"),
    "grid_sampler": Line(routes="grid_sample", cast=F32_KEPT),
    "group_norm": Line(routes="group_norm", cast=NORM, densifies=True),
    "gru": Line(routes="gru", overloads=("input", "data"), cast=PROMOTE),
    "im2col": Line(routes="unfold"),
    "instance_norm": Line(routes="instance_norm", cast=NORM, densifies=True),
    "layer_norm": Line(routes="layer_norm", reading="passes", cast=NORM),
    "linear": Line(routes="linear", reading="passes", cast=LINEAR, densifies=True),
    "lstm": Line(routes="lstm", overloads=("input", "data"), cast=PROMOTE),
    "max_pool1d": Line(routes="max_pool", rank=1, densifies=True),
    "max_pool2d": Line(routes="max_pool", rank=2, reading="passes", densifies=True),
    "max_pool3d": Line(routes="max_pool", rank=3, reading="passes", densifies=True),
    "mean": Line(routes="mean", overloads=("dim",), reading="reduces", capture=True),
    "mkldnn_ext::mkldnn_convolution": Line(
        routes="mkldnn_convolution", reading="passes", densifies=True, needs_mkldnn_input=True
    ),
    "nll_loss_nd": Line(routes="negative_log_likelihood", cast=PROMOTE, needs_contiguous=True),
    "pad": Line(routes="constant_pad pad_from_inside", reading="passes", densifies=True),
    "scaled_dot_product_attention": Line(routes="attention", cast=PROMOTE, routes_inside=True),
    "_scaled_dot_product_attention_math": Line(routes_inside=True),
    "torchvision::roi_align": Line(routes="roi_align"),
    "upsample_bicubic2d": Line(routes="cubic_interpolation", overloads=("vec",), rank=2, reading="image"),
    "upsample_bilinear2d": Line(routes="linear_interpolation", overloads=("vec",), rank=2, reading="image"),
    "upsample_linear1d": Line(routes="linear_interpolation", overloads=("vec",), rank=1),
    "upsample_nearest1d": Line(routes="nearest", overloads=("vec",), rank=1),
    "upsample_nearest2d": Line(routes="nearest", overloads=("vec",), rank=2, reading="image"),
    "upsample_nearest3d": Line(routes="nearest", overloads=("vec",), rank=3, reading="image"),
    "_upsample_nearest_exact1d": Line(routes="nearest_exact", overloads=("vec",), rank=1),
    "_upsample_nearest_exact2d": Line(routes="nearest_exact", overloads=("vec",), rank=2, reading="image"),
    "_upsample_nearest_exact3d": Line(routes="nearest_exact", overloads=("vec",), rank=3, reading="image"),
    "upsample_trilinear3d": Line(routes="linear_interpolation", overloads=("vec",), rank=3, reading="image"),
    # Captures
    "bitwise_and logical_and": Line(capture="and", order="declared"),
    "bitwise_not logical_not": Line(capture="not"),
    "bitwise_or logical_or": Line(capture="or", order="declared"),
    "sgn": Line(capture="sign"),
    "abs clamp clamp_max clamp_min cos erf exp expm1 log log1p neg pow reciprocal rsqrt sign": Line(capture=True),
    "sin sqrt": Line(capture=True),
    "elu hardsigmoid leaky_relu relu sigmoid silu softplus tanh": Line(capture=True, densifies=True),
    "gelu_backward sigmoid_backward silu_backward tanh_backward": Line(capture=True, order="declared"),
    "addcdiv addcmul eq ge gt le lt maximum minimum ne": Line(capture=True, order="declared", promotes=True),
    "hardtanh": Line(capture=True, order="like_first", densifies=True),
    "rsub": Line(capture=True, order="swapped", promotes=True),
    "threshold_backward": Line(capture=True, reported="relu", order="swapped"),
    "_to_copy": Line(reading="copies", capture=True, reported="to", order="like_first"),
    "cat": Line(reading="image", capture=True),
    "copy": Line(reading="pointwise", capture=True),
    "new_empty_strided": Line(reading="passes", capture="new_zeros", uninitialized=True),
    "new_zeros zeros_like": Line(reading="passes", capture=True),
    "gelu hardswish mish": Line(reading="pointwise", capture=True, densifies=True),
    "elu_backward hardsigmoid_backward": Line(reading="pointwise", capture=True, order="declared"),
    "hardswish_backward hardtanh_backward": Line(reading="pointwise", capture=True, order="declared"),
    "mish_backward softplus_backward": Line(reading="pointwise", capture=True, order="declared"),
    "add sub where": Line(reading="pointwise", capture=True, order="declared", promotes=True),
    "mul": Line(reading="pointwise", capture=True, order="declared", promotes=True, updates=True),
    "leaky_relu_backward": Line(reading="pointwise", capture=True, order="swapped"),
    "_prelu_kernel": Line(reading="pointwise", capture=True, reported="prelu", order="like_first", cast=PROMOTE_KEPT),
    "_prelu_kernel_backward": Line(reading="pointwise", capture=True, reported="prelu", order="swapped"),
    "linalg_vector_norm std std_mean sum var var_mean": Line(reading="reduces", capture=True),
    "pixel_shuffle pixel_unshuffle": Line(rank=2, reading="image", capture=True),
    "amax argmax max": Line(reading="reduces", capture=True),
    "_log_softmax _softmax": Line(reading="rows", capture=True),
    "_log_softmax_backward_data": Line(reading="captured", capture=True, reported="_log_softmax"),
    "_softmax_backward_data": Line(reading="captured", capture=True, reported="_softmax", cast=PROMOTE),
    "masked_fill": Line(reading="captured", capture=True, order="contiguous", promotes=True),
    "log_sigmoid_forward": Line(reading="captured", capture=True, reported="log_sigmoid", order="contiguous"),
    "log_sigmoid_backward": Line(reading="captured", capture=True, order="like_first"),
    "mse_loss smooth_l1_loss": Line(reading="captured", capture=True, order="declared", cast=PROMOTE),
    "binary_cross_entropy huber_loss": Line(reading="captured", capture=True, order="like_first", cast=PROMOTE),
    "binary_cross_entropy_backward": Line(reading="captured", capture=True, order="like_second"),
    "binary_cross_entropy_with_logits": Line(reading="captured", capture=True, order="like_second"),
    "huber_loss_backward mse_loss_backward smooth_l1_loss_backward": Line(
        reading="captured", capture=True, order="contiguous"
    ),
    # Special cases on MKLDNN tensors
    "_mkldnn_ext::convolve": Line(kind="dense", reading="passes"),
    # Stock's _mkldnn_reshape shares a raw pointer without its owner, so it must never see our memory.
    "_mkldnn_reshape": Line(kind="dense", substitute="aten::reshape"),
    "detach": Line(kind="detach", reading="passes"),
    "detach_": Line(kind="detach_in_place"),
    "_backward _has_compatible_shallow_copy_type _version data is_leaf output_nr": Line(kind="identity"),
    "requires_grad_ retain_grad retains_grad set_data": Line(kind="identity"),
    "as_strided_copy as_strided_scatter is_set_to resize_ resize_as_ set_ to_sparse": Line(kind="refused"),
    "to_sparse_bsc to_sparse_bsr to_sparse_csc to_sparse_csr view_as_complex": Line(kind="refused"),
    "as_strided": Line(kind="refused", reading="passes"),
    "_to_dense to_dense to_mkldnn_backward": Line(kind="to_dense"),
    "to_mkldnn": Line(kind="to_mkldnn"),
    "view view_as": Line(kind="view", reading="passes"),
    # torch's kernels that need nothing to be materialized
    "_adaptive_avg_pool2d channel_shuffle": Line(rank=2, reading="image"),
    "reflection_pad2d replication_pad2d": Line(rank=2, reading="image"),
    "_upsample_bicubic2d_aa _upsample_bilinear2d_aa": Line(rank=2, reading="image", cast=F32_KEPT),
    "adaptive_max_pool2d max_pool2d_with_indices": Line(rank=2, reading="image", densifies=True),
    "reflection_pad3d replication_pad3d": Line(rank=3, reading="image"),
    "max_pool3d_with_indices": Line(rank=3, reading="image", densifies=True),
    "clone": Line(reading="copies"),
    "constant_pad_nd": Line(reading="image"),
    # Tagged as pointwise, but their results are not laid out as an elementwise kernel's are.
    "equal mvlgamma": Line(reading="materializes"),
    "_mkldnn_ext::run_node _reshape_alias _unsafe_view alias alpha_dropout broadcast_to": Line(reading="passes"),
    "chunk concat concatenate contiguous diagonal empty_like expand expand_as": Line(reading="passes"),
    "feature_alpha_dropout feature_dropout flatten full_like is_same_size mT": Line(reading="passes"),
    "max_pool1d_with_indices mkldnn_ext::mkldnn_convolution_backward_into moveaxis": Line(reading="passes"),
    "movedim narrow new_empty new_full new_ones numpy_T": Line(reading="passes"),
    "ones_like permute rand_like randn_like ravel reshape reshape_as select slice split": Line(reading="passes"),
    "split_with_sizes squeeze sum_to_size swapaxes swapdims t to transpose unbind": Line(reading="passes"),
    "unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze": Line(reading="passes"),
    "absolute divide greater greater_equal less less_equal multiply negative not_equal": Line(reading="passes"),
    "special_erf special_expit special_expm1 special_log1p subtract true_divide": Line(reading="passes"),
    "cosine_similarity diff hstack kl_div l1_loss result_type tensor_split": Line(reading="passes"),
    "matmul": Line(reading="passes", cast=PROMOTE, functions="__matmul__ __rmatmul__"),
    "prelu": Line(reading="passes", cast=PROMOTE_KEPT, densifies=True),
    "adaptive_max_pool1d log_sigmoid log_softmax softmax": Line(reading="passes", densifies=True),
    "mkldnn_ext::mkldnn_convolution_backward": Line(reading="passes", densifies=True, layout_follows="0 2"),
    "mkldnn_ext::mkldnn_convolution_backward_weights": Line(reading="passes", densifies=True, layout_follows="0"),
    "mkldnn_ext::mkldnn_convolution_backward_input": Line(reading="passes", densifies=True, layout_follows="1"),
    "broadcast_tensors type_as": Line(reading="passes", returns_view=True),
    "fill hardshrink_backward softshrink_backward threshold zero": Line(reading="pointwise"),
    "all amin aminmax any argmin min": Line(reading="reduces"),
    "addmm mm": Line(reading="reduces", cast=PROMOTE),
    "native_layer_norm_backward": Line(reading="rows"),
    "native_layer_norm": Line(reading="rows", cast=NORM),
    # Others
    "_scaled_dot_product_flash_attention_for_cpu nll_loss2d": Line(cast=PROMOTE, needs_contiguous=True),
    "lerp": Line(cast=PROMOTE, updates=True),
    "adaptive_max_pool3d celu relu6 selu": Line(densifies=True),
    "convolution_backward": Line(layout_follows="1 2"),
    "embedding": Line(layout_follows="1"),
    "_foreach_add_ _foreach_addcdiv_ _foreach_lerp_ _foreach_mul_ _foreach_sub_": Line(updates=True),
    "_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_ add_ addcdiv_ sub_": Line(updates=True),
    # Casts alone. torch accepts bf16 for grid_sampler and matrix_exp, but its results are then far off, or NaN.
    "_add_relu _cdist_forward _ctc_loss _dirichlet_grad _fft_r2c _grid_sampler_2d_cpu_fallback": Line(cast=F32),
    "_linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd": Line(cast=F32),
    "_pdist_forward _sample_dirichlet _standard_gamma _standard_gamma_grad binomial cdist": Line(cast=F32),
    "cholesky cholesky_inverse cholesky_solve choose_qparams_optimized complex ctc_loss det": Line(cast=F32),
    "fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2 fft_ifftn": Line(cast=F32),
    "fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn": Line(cast=F32),
    "fused_moving_avg_obs_fake_quant geqrf histogram histogramdd inverse istft linalg_cholesky": Line(cast=F32),
    "linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh linalg_eigvals": Line(cast=F32),
    "linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor": Line(cast=F32),
    "linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor": Line(cast=F32),
    "linalg_lu_factor_ex linalg_lu_solve linalg_matrix_rank linalg_pinv linalg_qr linalg_slogdet": Line(cast=F32),
    "linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals": Line(cast=F32),
    "linalg_tensorinv linalg_tensorsolve linalg_vander logdet lu_solve multi_margin_loss": Line(cast=F32),
    "multilabel_margin_loss multilabel_margin_loss_forward nanquantile orgqr ormqr pdist pinverse": Line(cast=F32),
    "polar qr quantile quantize_per_channel quantize_per_tensor quantize_per_tensor_dynamic": Line(cast=F32),
    "slogdet sparse_sampled_addmm special_airy_ai special_bessel_j0 special_bessel_j1": Line(cast=F32),
    "special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t": Line(cast=F32),
    "special_chebyshev_polynomial_u special_chebyshev_polynomial_v special_chebyshev_polynomial_w": Line(cast=F32),
    "special_erfcx special_hermite_polynomial_h special_hermite_polynomial_he": Line(cast=F32),
    "special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr": Line(cast=F32),
    "special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0": Line(cast=F32),
    "special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0": Line(cast=F32),
    "special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t": Line(cast=F32),
    "special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v": Line(cast=F32),
    "special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_zeta stft svd": Line(cast=F32),
    "linalg_matrix_sqrth linalg_polar triangular_solve view_as_complex_copy": Line(cast=F32),
    "_lu_with_info": Line(cast=F32, functions="lu pca_lowrank svd_lowrank"),
    "_fake_quantize_learnable_per_channel_affine fake_quantize_per_channel_affine": Line(cast=F32_KEPT),
    "fake_quantize_per_channel_affine_cachemask grid_sampler_2d": Line(cast=F32_KEPT),
    "linalg_matrix_exp linalg_matrix_norm linalg_matrix_power linalg_norm matrix_exp": Line(cast=F32_KEPT),
    "histc matrix_power special_i1 special_i1e": Line(cast=F32_KEPT),
    "grid_sampler_3d": Line(cast=F32_KEPT, functions="grid_sample"),
    "_upsample_inter_area2d": Line(cast=F32_KEPT),
    "_upsample_lanczos2d_aa": Line(cast=F32_KEPT, functions="interpolate"),
    "nuclear_norm": Line(cast=F32_KEPT, functions="norm"),
    "_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit_no_training": Line(cast=NORM),
    "batch_norm_update_stats native_batch_norm native_group_norm": Line(cast=NORM),
    "_addmm_activation _chunk_cat _convolution_mode _embedding_bag _euclidean_dist": Line(cast=PROMOTE),
    "_foreach_lerp _foreach_mm _grouped_mm _index_put_impl": Line(cast=PROMOTE),
    "_sparse_addmm _sparse_mm _trilinear _unsafe_index_put _weight_norm": Line(cast=PROMOTE),
    "_weight_norm_interface addbmm addmv addr allclose bilinear": Line(cast=PROMOTE),
    "c10d::_allgather_base_ c10d::_reduce_scatter_base_ cartesian_prod chain_matmul conv_tbc": Line(cast=PROMOTE),
    "cross dot einsum embedding_bag gru_cell heaviside hspmm index_add": Line(cast=PROMOTE),
    "index_copy index_put index_reduce inner isclose linalg_cross linalg_matmul": Line(cast=PROMOTE),
    "linalg_multi_dot linalg_vecdot lstm_cell masked_scatter meshgrid mv": Line(cast=PROMOTE),
    "nll_loss nll_loss_forward put rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell scatter": Line(cast=PROMOTE),
    "scatter_add scatter_reduce slow_conv3d slow_conv_dilated2d slow_conv_dilated3d": Line(cast=PROMOTE),
    "slow_conv_transpose2d slow_conv_transpose3d smm sspaddmm tensordot": Line(cast=PROMOTE),
    "thnn_conv2d vdot": Line(cast=PROMOTE),
    "_unsafe_masked_index_put_accumulate": Line(cast=PROMOTE, functions="__setitem__"),
    "fractional_max_pool2d": Line(cast=PROMOTE, functions="fractional_max_pool2d_with_indices"),
    "fractional_max_pool3d": Line(cast=PROMOTE, functions="fractional_max_pool3d_with_indices"),
    "_native_multi_head_attention": Line(cast=PROMOTE_KEPT),
    "_transformer_encoder_layer_fwd": Line(cast=PROMOTE_KEPT, functions="multi_head_attention_forward"),
}

TABLE = {name if "::" in name else f"aten::{name}": line for names, line in _LINES.items() for name in names.split()}
assert len(TABLE) == sum(len(names.split()) for names in _LINES), "an operator has two lines"

# By qualified name, and by Python's `__name__`.
CASTS = {name + suffix: line.cast for name, line in TABLE.items() if line.cast for suffix in ("", "_")}
FUNCTION_CASTS = {name.removeprefix("aten::"): cast for name, cast in CASTS.items()} | {
    function: line.cast for line in TABLE.values() if line.cast for function in line.functions.split()
}


def reported_name(name: str) -> str:
    return TABLE[name].reported or name.removeprefix("aten::").removesuffix("_backward")


def native_lines() -> list[tuple[str, dict[str, str]]]:
    """The table as csrc/dispatch/operator_table.cpp reads it. Later fields replace earlier ones of the same name."""
    implied, own = [], []
    for name, line in TABLE.items():
        fields: dict[str, Any] = line._asdict() | {f"routes.{overload}": line.routes for overload in line.overloads}
        if line.cast:
            fields |= line.cast._asdict() | {"cast": line.cast.policy}
        if line.capture:
            capture = name.removeprefix("aten::") if line.capture is True else line.capture
            fields |= {"capture": capture, "reported": reported_name(name)}
        texts = {field: str(value) for field, value in fields.items() if value}
        own.append((name, texts))
        implied.append((f"{name}_", texts))
        if line.reading == "image":
            implied.append((f"{name}_backward", {"reading": "image", "rank": str(line.rank)}))
    return implied + own
