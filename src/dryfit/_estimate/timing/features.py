"""Names the features that the fitted time model reads, in the order of its weights."""

from operator import itemgetter

from dryfit._estimate.timing.launch import Family


class Features:
    """The names of a list of features. Called with a value for each name, it returns the values in their order."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self._in_order = itemgetter(*names)

    def __call__(self, **values: float) -> tuple[float, ...]:
        if len(values) != len(self.names):
            raise TypeError(f"These features are missing or unknown: {sorted(values.keys() ^ self.names)}")
        ordered: tuple[float, ...] = self._in_order(values)
        return ordered


# A name that starts with is_ or has_ is a flag, and one that starts with log_ is a scaled logarithm.
CARD = Features(
    "power_deficit",  # the log of the watts that the GPU lacks to hold its clock
    "power_deficit_squared",
    "tensor_power_deficit_squared",
    "log_tensor_flops_per_sm_cycle",
    "log_bytes_per_sm_cycle",
    "is_tensor_halved",  # on a GeForce, which therefore reaches its peak easily
    "is_fp32_doubled",  # with no more room to issue instructions, so that the peak is out of reach
    "has_hbm",
    "is_amd",
    "is_before_volta",
    "is_tensor_before_ampere",
    "is_tensor_from_hopper",  # on data-centre cards
    "is_tensor",
)
_TILING = ("log_compute_to_memory", "log_waves", "log_padding")
MATMUL = Features(
    *_TILING,
    "log_short_side",
    "log_long_side",
    "log_depth",
    "log_ideal_seconds",
    "is_batched",
    "is_on_tensor_cores",
    "is_fp32",
    "is_8_bit",
    "cached_share",
    "is_off_16_bytes",  # a row's length, which rules out the widest loads
    "is_off_8_bytes",
    "is_off_4_bytes",  # which rules out all vector loads
    "is_compiled_off_16_bytes",  # Inductor may pad such a product
    "is_depth_off_16_bytes",
    "is_left_transposed",
    "is_right_transposed",
    "has_bias",
    "is_thin",  # with a side that one tensor-core instruction covers
    "is_shallow",  # too much so to fill the pipeline of loads
)
_ANY_CONVOLUTION = (
    "is_input_gradient",
    "is_weight_gradient",
    "is_channels_last",
    "is_compiled",
    "is_fp32",
    "log_window",
    "is_pointwise",
    "log_stride",
    "is_dilated",
    "log_output_area",
    "log_output_positions",
    "cached_share",
    "is_input_off_16_bytes",  # these four are of a pixel's channels
    "is_input_off_4_bytes",
    "is_output_off_16_bytes",
    "is_output_off_4_bytes",
    "is_beyond_32_bit_offsets",
)
CONVOLUTION = Features(
    *_ANY_CONVOLUTION,
    *_TILING,
    "log_input_channels",  # from here on, channels are those of one group
    "log_output_channels",
    "is_grouped",
    "has_grouped_kernel",
    "lacks_grouped_kernel",
    "is_grouped_channels_last_gradient",
    "log_groups",
    "is_patchwise",  # its windows do not overlap
    "needs_transposes",  # to channels-last and back, for tensor cores
    "is_input_off_8_channels",
    "is_input_off_32_channels",
    "is_output_off_32_channels",
    "is_on_tensor_cores",
    "is_stem",  # it reads an image's few channels
    "is_channels_first_pointwise",  # which is a matrix product, with no transposes
    "is_channels_first_off_8_pixels",  # so that its rows are misaligned
    "is_plain_3x3",  # which Winograd's method suits
)
DEPTHWISE = Features(
    *_ANY_CONVOLUTION,
    "log_groups",
    "has_multiplier",
    "is_off_32_groups",
    "is_3x3_or_5x5",
    "is_7x7",
    "is_oblong",
    "is_torchs_kernel",  # and not cuDNN's
    "is_cudnn_fallback",  # for a window that has no kernel of its own
    "is_cudnn_channels_first",
    "log_compute_to_memory",
)
ATTENTION = Features(
    "log_compute_to_memory",
    "log_waves",
    "log_queries",
    "log_keys",
    "log_head_size",
    "log_heads_per_key_head",
    "is_decoding",
    "backward_slowdown",
    "is_efficient_kernel",
    "is_causal",
    "log_padding",
    "has_mask",
    "cached_share",
)
# Kinds of memory-bound kernel that CUDA implements differently.
STYLES = (
    *("vectorized", "strided", "cast", "transpose", "cat", "fill", "dropout", "reduce"),
    *("batch_norm_eval", "layer_norm", "softmax", "max_pool", "average_pool", "gather", "scatter"),
    *("batch_norm", "group_norm", "layer_norm_backward", "softmax_backward", "pool_backward"),
    *("batch_norm_backward", "interpolate", "sort"),
)
STREAMING = Features(
    *(f"is_{style}" for style in STYLES),
    "has_channels_inside",
    "is_below_32_bits",
    "has_costly_math",
    "log_window_overlap",
    "log_row_length",
    "log_inner_channels",
    "is_row_off_4_elements",
    "log_channels_per_sm",
    "log_axes",  # that are left when neighbours are merged. Each costs a division for every element
    "has_slow_cast",  # inside a kernel that computes offsets
    "has_gaps",
    "is_outer_reduction",
    "log_reuse_distance",  # in a transpose, the elements written before the source's next one is needed
    "log_source_stride",
    "is_in_place",
    "write_balance",  # from -1 for a kernel that only reads, to 1 for one that only writes
    "log_row_padding",
    "log_idle_sms",
    "cached_share",
    "cached_share_cubed",  # a sweep over more than the cache holds evicts most of it before it is read
)
# A fused kernel's counts of ops, each as half of how many there are, up to 3.
FUSED_COUNTS = (
    *("reductions", "norms", "batch_norms", "softmaxes", "poolings", "copies", "cats", "gathers", "transposes"),
    *("costly_ops", "output_sizes"),
)
FUSED = Features("log_ops", "log_bytes_saved", *FUSED_COUNTS, "has_odd_rows", "cached_share", "cached_share_cubed")

SHAPE_FEATURES: dict[Family, Features] = {
    "matmul": MATMUL,
    "convolution": CONVOLUTION,
    "depthwise": DEPTHWISE,
    "attention": ATTENTION,
    "streaming": STREAMING,
    "fused": FUSED,
}
