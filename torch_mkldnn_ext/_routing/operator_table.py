"""The operator table: all that we know about an operator stands on its line. One without a line runs as stock does.

A key lists the operators that share a line, without their overloads. They are ATen's unless they have a namespace. A
line also covers the in-place variant, and an image operator's reading covers its backward. The extension receives the
table at import, and csrc/dispatch/operator_table.cpp adds what follows from each overload's schema.

Other code asks the table what an operator is like, and never tests its name.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .casts import CONVOLUTION, F32, F32_KEPT, LAYER_NORM, LINEAR, NORM, PROMOTE, PROMOTE_KEPT, Cast

# csrc/dispatch/operator_table.h has the same four enumerations, with the same numbers.


class Reading(IntEnum):
    """How torch's own kernel can run on the buffers behind lazy tensors."""

    DEFAULT = 0  # POINTWISE if torch tags the operator as such, and otherwise MATERIALIZED
    MATERIALIZED = 1  # It cannot, so its operands are materialized.
    PASS_THROUGH = 2  # It reads no memory itself: it is a view, a factory, or a composite of other operators.
    CAPTURE_ONLY = 3  # It cannot, but the capture is asked before the operands are materialized.
    POINTWISE = 4  # It works element by element, in any memory order.
    COPY = 5  # It works in any order, and its result has the order that a memory format asks for.
    ANY_ORDER = 6  # It works in any order, and its results are contiguous.
    ROWS = 7  # It wants contiguous operands, and its results are contiguous.
    IMAGE = 8  # It has a channels-last kernel, and gives contiguous results for contiguous operands.


class ResultOrder(IntEnum):
    """Which strides stock gives the result of a pointwise operator."""

    UNKNOWN = 0  # Those of torch's iterator, but we do not know which operand wins if their orders differ.
    DECLARED = 1  # Those of torch's iterator, where the first operand wins.
    SWAPPED = 2  # Those of torch's iterator, where the second operand wins.
    LIKE_FIRST = 3  # Exactly those of the first operand.
    LIKE_SECOND = 4  # Exactly those of the second operand.
    CONTIGUOUS = 5


class Kind(IntEnum):
    """What the operator does with an MKLDNN tensor."""

    DEFAULT = 0  # STOCK for torch's MKLDNN operators, IDENTITY for our private ones, and otherwise DENSE
    DENSE = 1  # It is unwrapped, the operator runs on the dense tensor, and the result is wrapped.
    STOCK = 2  # torch's own MKLDNN kernel reads it.
    IDENTITY = 3  # The operator is about the tensor object and not its values, so it gets the tensor as it is.
    SHALLOW_COPY_CHECK = 4  # The same, for the check with which `x.data = y` begins. It materializes y.
    REFUSED = 5  # The operator would expose strides or storage, so it raises an error.
    DETACH = 6
    DETACH_IN_PLACE = 7
    TO_DENSE = 8
    TO_MKLDNN = 9
    VIEW = 10  # It succeeds whatever the strides, if need be as a forced view.


class Reduction(IntEnum):
    """Marks the two plain reductions, which may add their terms in the order of memory."""

    NONE = 0
    SUM = 1
    MEAN = 2


class Line(NamedTuple):
    # Routes (csrc/dispatch/routes.h) answer a call above autograd.
    routes: tuple[str, ...] = ()  # their registered names, in the order in which they are asked
    overloads: tuple[str, ...] = ("",)  # the overloads that have these routes
    rank: int = 0  # the number of spatial dimensions, for routes and for Reading.IMAGE
    transposed: bool = False  # it is a transposed convolution
    needs_mkldnn_input: bool = False  # dense input is not routed: compiled code passes that, and keeps the memory
    routes_inside: bool = False  # it is a composite, and the operators that it calls are routed

    # A capture (csrc/dispatch/capture.h) answers a call below autograd.
    capture: str | bool = False  # its registered name, or True if that is the operator's
    captured_overloads: tuple[str, ...] = ()  # the overloads that have the capture, if not all do
    reported: str = ""  # its name in report() and verify(), if that is not the operator's without "_backward"
    uninitialized: bool = False  # its result may hold any values, so verify() has nothing to check
    promotes: bool = False  # its operands may differ in dtype
    order: ResultOrder = ResultOrder.UNKNOWN

    # Where neither answers, torch's kernel runs.
    reading: Reading = Reading.DEFAULT
    reduction: Reduction = Reduction.NONE
    assigns: bool = False  # it only copies its second operand into its first, which our transposing copy does faster
    needs_contiguous: bool = False  # torch's kernel fails on channels-last memory
    densifies: bool = False  # sparse operands and gradients are made dense first

    # On MKLDNN tensors.
    kind: Kind = Kind.DEFAULT
    substitute: str = ""  # an operator that runs in its place
    layout_follows: tuple[int, ...] = ()  # the argument whose layout each result takes; the last serves the rest
    returns_view: bool = False  # it may return a view, although its schema does not say so

    # With bf16 weights.
    cast: Cast | None = None
    functions: tuple[str, ...] = ()  # Python functions that call it, and need the same cast when they are traced
    updates: bool = False  # optimizers and moving averages use it, so it is watched for updates that vanish in bf16
    clones: bool = False  # its result is a copy of its operand, and is watched if the operand is


_LINES = {
    # Routes
    "adaptive_avg_pool1d": Line(
        routes=("adaptive_average_pool",), rank=1, reading=Reading.PASS_THROUGH, densifies=True
    ),
    "adaptive_avg_pool2d": Line(
        routes=("mean", "adaptive_average_pool"), rank=2, reading=Reading.IMAGE, densifies=True
    ),
    "adaptive_avg_pool3d": Line(routes=("adaptive_average_pool",), rank=3, densifies=True),
    "avg_pool1d": Line(routes=("average_pool",), rank=1, reading=Reading.PASS_THROUGH, densifies=True),
    "avg_pool2d": Line(routes=("average_pool",), rank=2, reading=Reading.IMAGE, densifies=True),
    "avg_pool3d": Line(
        routes=("average_pool",), rank=3, cast=F32_KEPT, functions=("local_response_norm", "lp_pool3d"), densifies=True
    ),
    "baddbmm": Line(routes=("batched_product",), cast=PROMOTE),
    "batch_norm": Line(routes=("batch_norm",), cast=NORM, densifies=True),
    "bmm": Line(routes=("batched_product",), reading=Reading.ANY_ORDER, cast=PROMOTE),
    "col2im": Line(routes=("fold",)),
    "conv1d": Line(routes=("convolution",), overloads=("", "padding"), rank=1, cast=CONVOLUTION, densifies=True),
    "conv2d": Line(routes=("convolution",), overloads=("", "padding"), rank=2, cast=CONVOLUTION, densifies=True),
    "conv3d": Line(routes=("convolution",), overloads=("", "padding"), rank=3, cast=CONVOLUTION, densifies=True),
    "conv_transpose1d": Line(routes=("convolution",), rank=1, transposed=True, cast=CONVOLUTION, densifies=True),
    "conv_transpose2d": Line(
        routes=("convolution",), overloads=("input",), rank=2, transposed=True, cast=CONVOLUTION, densifies=True
    ),
    "conv_transpose3d": Line(
        routes=("convolution",), overloads=("input",), rank=3, transposed=True, cast=CONVOLUTION, densifies=True
    ),
    "_convolution convolution": Line(routes=("convolution",), cast=PROMOTE, needs_mkldnn_input=True),
    "cross_entropy_loss": Line(
        routes=("cross_entropy",),
        reading=Reading.PASS_THROUGH,
        cast=PROMOTE,
        functions=("cross_entropy", "linear_cross_entropy"),
    ),
    "div": Line(
        routes=("rescale",),
        overloads=("Tensor",),
        reading=Reading.POINTWISE,
        capture=True,
        order=ResultOrder.DECLARED,
        promotes=True,
    ),
    "dropout": Line(routes=("dropout",), reading=Reading.PASS_THROUGH),
    "grid_sampler": Line(routes=("grid_sample",), cast=F32_KEPT),
    "group_norm": Line(routes=("group_norm",), cast=NORM, densifies=True),
    "gru": Line(routes=("gru",), overloads=("input", "data"), cast=PROMOTE),
    "im2col": Line(routes=("unfold",)),
    "instance_norm": Line(routes=("instance_norm",), cast=NORM, densifies=True),
    "layer_norm": Line(routes=("layer_norm",), reading=Reading.PASS_THROUGH, cast=LAYER_NORM),
    "linear": Line(routes=("linear",), reading=Reading.PASS_THROUGH, cast=LINEAR, densifies=True),
    "lstm": Line(routes=("lstm",), overloads=("input", "data"), cast=PROMOTE),
    "max_pool1d": Line(routes=("max_pool",), rank=1, densifies=True),
    "max_pool2d": Line(routes=("max_pool",), rank=2, reading=Reading.PASS_THROUGH, densifies=True),
    "max_pool3d": Line(routes=("max_pool",), rank=3, reading=Reading.PASS_THROUGH, densifies=True),
    "mean": Line(
        routes=("mean",), overloads=("dim",), reading=Reading.ANY_ORDER, capture=True, reduction=Reduction.MEAN
    ),
    "mkldnn_ext::mkldnn_convolution": Line(
        routes=("mkldnn_convolution",), reading=Reading.PASS_THROUGH, densifies=True, needs_mkldnn_input=True
    ),
    "nll_loss_nd": Line(routes=("negative_log_likelihood",), cast=PROMOTE, needs_contiguous=True),
    "pad": Line(routes=("constant_pad", "pad_from_inside"), reading=Reading.PASS_THROUGH, densifies=True),
    "scaled_dot_product_attention": Line(routes=("attention",), cast=PROMOTE, routes_inside=True),
    "_scaled_dot_product_attention_math": Line(routes_inside=True),
    "torchvision::roi_align": Line(routes=("roi_align",)),
    "upsample_bicubic2d": Line(routes=("cubic_interpolation",), overloads=("vec",), rank=2, reading=Reading.IMAGE),
    "upsample_bilinear2d": Line(routes=("linear_interpolation",), overloads=("vec",), rank=2, reading=Reading.IMAGE),
    "upsample_linear1d": Line(routes=("linear_interpolation",), overloads=("vec",), rank=1),
    "upsample_nearest1d": Line(routes=("nearest",), overloads=("vec",), rank=1),
    "upsample_nearest2d": Line(routes=("nearest",), overloads=("vec",), rank=2, reading=Reading.IMAGE),
    "upsample_nearest3d": Line(routes=("nearest",), overloads=("vec",), rank=3, reading=Reading.IMAGE),
    "_upsample_nearest_exact1d": Line(routes=("nearest_exact",), overloads=("vec",), rank=1),
    "_upsample_nearest_exact2d": Line(routes=("nearest_exact",), overloads=("vec",), rank=2, reading=Reading.IMAGE),
    "_upsample_nearest_exact3d": Line(routes=("nearest_exact",), overloads=("vec",), rank=3, reading=Reading.IMAGE),
    "upsample_trilinear3d": Line(routes=("linear_interpolation",), overloads=("vec",), rank=3, reading=Reading.IMAGE),
    # Captures
    "bitwise_and logical_and": Line(capture="and", order=ResultOrder.DECLARED),
    "bitwise_not logical_not": Line(capture="not"),
    "bitwise_or logical_or": Line(capture="or", order=ResultOrder.DECLARED),
    "sgn": Line(capture="sign"),
    "abs clamp clamp_max clamp_min cos erf exp expm1 log log1p neg pow reciprocal rsqrt sign": Line(capture=True),
    "sin sqrt": Line(capture=True),
    "elu hardsigmoid leaky_relu relu sigmoid silu softplus tanh": Line(capture=True, densifies=True),
    "gelu_backward sigmoid_backward silu_backward tanh_backward": Line(capture=True, order=ResultOrder.DECLARED),
    "addcdiv addcmul eq ge gt le lt maximum minimum ne": Line(capture=True, order=ResultOrder.DECLARED, promotes=True),
    "hardtanh": Line(capture=True, order=ResultOrder.LIKE_FIRST, densifies=True),
    "rsub": Line(capture=True, order=ResultOrder.SWAPPED, promotes=True),
    "threshold_backward": Line(capture=True, reported="relu", order=ResultOrder.SWAPPED),
    "_to_copy": Line(reading=Reading.COPY, capture=True, reported="to", order=ResultOrder.LIKE_FIRST),
    "cat": Line(reading=Reading.IMAGE, capture=True),
    "copy": Line(reading=Reading.POINTWISE, capture=True, assigns=True),
    "new_empty_strided": Line(reading=Reading.PASS_THROUGH, capture="new_zeros", uninitialized=True),
    "new_zeros zeros_like": Line(reading=Reading.PASS_THROUGH, capture=True),
    "gelu hardswish mish": Line(reading=Reading.POINTWISE, capture=True, densifies=True),
    "elu_backward hardsigmoid_backward": Line(reading=Reading.POINTWISE, capture=True, order=ResultOrder.DECLARED),
    "hardswish_backward hardtanh_backward": Line(reading=Reading.POINTWISE, capture=True, order=ResultOrder.DECLARED),
    "mish_backward softplus_backward": Line(reading=Reading.POINTWISE, capture=True, order=ResultOrder.DECLARED),
    "add sub where": Line(reading=Reading.POINTWISE, capture=True, order=ResultOrder.DECLARED, promotes=True),
    "mul": Line(reading=Reading.POINTWISE, capture=True, order=ResultOrder.DECLARED, promotes=True, updates=True),
    "leaky_relu_backward": Line(reading=Reading.POINTWISE, capture=True, order=ResultOrder.SWAPPED),
    "_prelu_kernel": Line(
        reading=Reading.POINTWISE, capture=True, reported="prelu", order=ResultOrder.LIKE_FIRST, cast=PROMOTE_KEPT
    ),
    "_prelu_kernel_backward": Line(
        reading=Reading.POINTWISE, capture=True, reported="prelu", order=ResultOrder.SWAPPED
    ),
    "linalg_vector_norm": Line(reading=Reading.ANY_ORDER, capture=True),
    "std std_mean var var_mean": Line(reading=Reading.ANY_ORDER, capture=True, captured_overloads=("correction",)),
    "sum": Line(reading=Reading.ANY_ORDER, capture=True, reduction=Reduction.SUM),
    "pixel_shuffle pixel_unshuffle": Line(rank=2, reading=Reading.IMAGE, capture=True),
    "amax argmax max": Line(reading=Reading.ANY_ORDER, capture=True),
    "_log_softmax _softmax": Line(reading=Reading.ROWS, capture=True),
    "_log_softmax_backward_data": Line(reading=Reading.CAPTURE_ONLY, capture=True, reported="_log_softmax"),
    "_softmax_backward_data": Line(reading=Reading.CAPTURE_ONLY, capture=True, reported="_softmax", cast=PROMOTE),
    "masked_fill": Line(reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.CONTIGUOUS, promotes=True),
    "log_sigmoid_forward": Line(
        reading=Reading.CAPTURE_ONLY, capture=True, reported="log_sigmoid", order=ResultOrder.CONTIGUOUS
    ),
    "log_sigmoid_backward": Line(reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.LIKE_FIRST),
    "mse_loss smooth_l1_loss": Line(
        reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.DECLARED, cast=PROMOTE
    ),
    "binary_cross_entropy huber_loss": Line(
        reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.LIKE_FIRST, cast=PROMOTE
    ),
    "binary_cross_entropy_backward": Line(reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.LIKE_SECOND),
    "binary_cross_entropy_with_logits": Line(reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.LIKE_SECOND),
    "huber_loss_backward mse_loss_backward smooth_l1_loss_backward": Line(
        reading=Reading.CAPTURE_ONLY, capture=True, order=ResultOrder.CONTIGUOUS
    ),
    # Special cases on MKLDNN tensors
    "_mkldnn_ext::convolve": Line(kind=Kind.DENSE, reading=Reading.PASS_THROUGH),
    # Stock's _mkldnn_reshape shares a raw pointer without its owner, so it must never see our memory.
    "_mkldnn_reshape": Line(kind=Kind.DENSE, substitute="aten::reshape"),
    "detach": Line(kind=Kind.DETACH, reading=Reading.PASS_THROUGH),
    "detach_": Line(kind=Kind.DETACH_IN_PLACE),
    "_has_compatible_shallow_copy_type": Line(kind=Kind.SHALLOW_COPY_CHECK),
    "_backward _version data is_leaf output_nr": Line(kind=Kind.IDENTITY),
    "requires_grad_ retain_grad retains_grad set_data": Line(kind=Kind.IDENTITY),
    "as_strided_copy as_strided_scatter is_set_to resize_ resize_as_ set_ to_sparse": Line(kind=Kind.REFUSED),
    "to_sparse_bsc to_sparse_bsr to_sparse_csc to_sparse_csr view_as_complex": Line(kind=Kind.REFUSED),
    "as_strided": Line(kind=Kind.REFUSED, reading=Reading.PASS_THROUGH),
    "_to_dense to_dense to_mkldnn_backward": Line(kind=Kind.TO_DENSE),
    "to_mkldnn": Line(kind=Kind.TO_MKLDNN),
    "view view_as": Line(kind=Kind.VIEW, reading=Reading.PASS_THROUGH),
    # Kernels of torch's that can run without materializing their operands
    "_adaptive_avg_pool2d channel_shuffle": Line(rank=2, reading=Reading.IMAGE),
    "reflection_pad2d replication_pad2d": Line(rank=2, reading=Reading.IMAGE),
    "_upsample_bicubic2d_aa _upsample_bilinear2d_aa": Line(rank=2, reading=Reading.IMAGE, cast=F32_KEPT),
    "adaptive_max_pool2d max_pool2d_with_indices": Line(rank=2, reading=Reading.IMAGE, densifies=True),
    "reflection_pad3d replication_pad3d": Line(rank=3, reading=Reading.IMAGE),
    "max_pool3d_with_indices": Line(rank=3, reading=Reading.IMAGE, densifies=True),
    "clone": Line(reading=Reading.COPY, clones=True),
    "constant_pad_nd": Line(reading=Reading.IMAGE),
    # Tagged as pointwise, but their results are not laid out as an elementwise kernel's are.
    "equal mvlgamma": Line(reading=Reading.MATERIALIZED),
    "_mkldnn_ext::run_node _reshape_alias _unsafe_view alias alpha_dropout broadcast_to": Line(
        reading=Reading.PASS_THROUGH
    ),
    "chunk concat concatenate contiguous diagonal empty_like expand expand_as": Line(reading=Reading.PASS_THROUGH),
    "feature_alpha_dropout feature_dropout flatten full_like is_same_size mT": Line(reading=Reading.PASS_THROUGH),
    "max_pool1d_with_indices mkldnn_ext::mkldnn_convolution_backward_into moveaxis": Line(reading=Reading.PASS_THROUGH),
    "movedim narrow new_empty new_full new_ones numpy_T": Line(reading=Reading.PASS_THROUGH),
    "ones_like permute rand_like randn_like ravel reshape reshape_as select slice split": Line(
        reading=Reading.PASS_THROUGH
    ),
    "split_with_sizes squeeze sum_to_size swapaxes swapdims t to transpose unbind": Line(reading=Reading.PASS_THROUGH),
    "unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze": Line(reading=Reading.PASS_THROUGH),
    "absolute divide greater greater_equal less less_equal multiply negative not_equal": Line(
        reading=Reading.PASS_THROUGH
    ),
    "special_erf special_expit special_expm1 special_log1p subtract true_divide": Line(reading=Reading.PASS_THROUGH),
    "cosine_similarity diff hstack kl_div l1_loss result_type tensor_split": Line(reading=Reading.PASS_THROUGH),
    "matmul": Line(reading=Reading.PASS_THROUGH, cast=PROMOTE, functions=("__matmul__", "__rmatmul__")),
    "prelu": Line(reading=Reading.PASS_THROUGH, cast=PROMOTE_KEPT, densifies=True),
    "adaptive_max_pool1d log_sigmoid log_softmax softmax": Line(reading=Reading.PASS_THROUGH, densifies=True),
    "mkldnn_ext::mkldnn_convolution_backward": Line(
        reading=Reading.PASS_THROUGH, densifies=True, layout_follows=(0, 2)
    ),
    "mkldnn_ext::mkldnn_convolution_backward_weights": Line(
        reading=Reading.PASS_THROUGH, densifies=True, layout_follows=(0,)
    ),
    "mkldnn_ext::mkldnn_convolution_backward_input": Line(
        reading=Reading.PASS_THROUGH, densifies=True, layout_follows=(1,)
    ),
    "broadcast_tensors type_as": Line(reading=Reading.PASS_THROUGH, returns_view=True),
    "fill hardshrink_backward softshrink_backward threshold zero": Line(reading=Reading.POINTWISE),
    "all amin aminmax any argmin min": Line(reading=Reading.ANY_ORDER),
    "addmm mm": Line(reading=Reading.ANY_ORDER, cast=PROMOTE),
    "native_layer_norm_backward": Line(reading=Reading.ROWS),
    "native_layer_norm": Line(reading=Reading.ROWS, cast=LAYER_NORM),
    # Others
    "_scaled_dot_product_flash_attention_for_cpu nll_loss2d": Line(cast=PROMOTE, needs_contiguous=True),
    "lerp": Line(cast=PROMOTE, updates=True),
    "adaptive_max_pool3d celu relu6 selu": Line(densifies=True),
    "convolution_backward": Line(layout_follows=(1, 2)),
    "embedding": Line(layout_follows=(1,)),
    "_foreach_add_ _foreach_addcdiv_ _foreach_lerp_ _foreach_mul_ _foreach_sub_": Line(updates=True),
    "_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_ add_ addcdiv_ sub_": Line(updates=True),
    # Operators that only need a cast.
    # torch accepts bf16 for grid_sampler and matrix_exp, but its results are then far off, or NaN.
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
    "_lu_with_info": Line(cast=F32, functions=("lu", "pca_lowrank", "svd_lowrank")),
    "_fake_quantize_learnable_per_channel_affine fake_quantize_per_channel_affine": Line(cast=F32_KEPT),
    "fake_quantize_per_channel_affine_cachemask grid_sampler_2d": Line(cast=F32_KEPT),
    "linalg_matrix_exp linalg_matrix_norm linalg_matrix_power linalg_norm matrix_exp": Line(cast=F32_KEPT),
    "histc matrix_power special_i1 special_i1e": Line(cast=F32_KEPT),
    "grid_sampler_3d": Line(cast=F32_KEPT, functions=("grid_sample",)),
    "_upsample_inter_area2d": Line(cast=F32_KEPT),
    "_upsample_lanczos2d_aa": Line(cast=F32_KEPT, functions=("interpolate",)),
    "nuclear_norm": Line(cast=F32_KEPT, functions=("norm",)),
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
    "_unsafe_masked_index_put_accumulate": Line(cast=PROMOTE, functions=("__setitem__",)),
    "fractional_max_pool2d": Line(cast=PROMOTE, functions=("fractional_max_pool2d_with_indices",)),
    "fractional_max_pool3d": Line(cast=PROMOTE, functions=("fractional_max_pool3d_with_indices",)),
    "_native_multi_head_attention": Line(cast=PROMOTE_KEPT),
    "_transformer_encoder_layer_fwd": Line(cast=PROMOTE_KEPT, functions=("multi_head_attention_forward",)),
}

TABLE = {name if "::" in name else f"aten::{name}": line for names, line in _LINES.items() for name in names.split()}
assert len(TABLE) == sum(len(names.split()) for names in _LINES), "an operator has two lines"

# The casts by qualified name, for TorchScript, and by a Python function's `__name__`, for the tracers.
CASTS = {name + suffix: line.cast for name, line in TABLE.items() if line.cast for suffix in ("", "_")}
FUNCTION_CASTS = {name.removeprefix("aten::"): cast for name, cast in CASTS.items()}
FUNCTION_CASTS |= {function: line.cast for line in TABLE.values() if line.cast for function in line.functions}


def _interpolates_in_bf16(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    mode = args[3] if len(args) > 3 else kwargs.get("mode")
    antialias = args[6] if len(args) > 6 else kwargs.get("antialias")
    return mode != "inter-area" and not antialias


def _reinterprets_bits(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return isinstance(args[-1], torch.dtype)


# A traced call of one of these functions is not cast if its arguments pass the test.
CAST_EXEMPTIONS: dict[str, Callable[[Sequence[Any], dict[str, Any]], bool]] = {
    "interpolate": _interpolates_in_bf16,
    "view_copy": _reinterprets_bits,
}


class Conventions(NamedTuple):
    """What torch's naming conventions say about a function. A tracer has no schema to ask."""

    in_place: bool  # it writes to its first operand
    per_element: bool  # its arguments are lists, and each position in them is a separate call
    updates_statistics: bool  # it may write to running statistics
    is_weighted_layer: bool  # its operands are an input, a weight and a bias, as a convolution's or a linear layer's


def conventions_of(name: str) -> Conventions:
    """`name` has no overload, and no namespace if it is ATen's. Dynamo traces this function."""
    return Conventions(
        in_place=name == "__setitem__" or (name.endswith("_") and not name.endswith("__")),
        per_element=name.startswith("_foreach_"),
        updates_statistics="batch_norm" in name or "instance_norm" in name,
        is_weighted_layer=name.startswith(("conv", "_conv", "linear")),
    )


def reported_name(name: str) -> str:
    return TABLE[name].reported or name.removeprefix("aten::").removesuffix("_backward")


def _with_capture_names(name: str, line: Line) -> Line:
    """Spell out the two names that a line may leave to follow from the operator's."""
    if not line.capture:
        return line._replace(capture="")
    capture = name.removeprefix("aten::") if line.capture is True else line.capture
    return line._replace(capture=capture, reported=reported_name(name))


def complete_lines() -> dict[str, Line]:
    """The table as the extension receives it, with the lines that it implies for in-place variants and backwards."""
    written = {name: _with_capture_names(name, line) for name, line in TABLE.items()}
    blank = Line(capture="")
    implied = {f"{name}_": line for name, line in written.items()}
    for name, line in written.items():
        if line.reading == Reading.IMAGE:
            implied[f"{name}_backward"] = blank._replace(reading=Reading.IMAGE, rank=line.rank)
    # Where an operator has both, the fields that are written on its line replace the implied ones.
    for name in written.keys() & implied.keys():
        fields = {field: value for field, value in written[name]._asdict().items() if value != getattr(blank, field)}
        written[name] = implied[name]._replace(**fields)
    return implied | written
