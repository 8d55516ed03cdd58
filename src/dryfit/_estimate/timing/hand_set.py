"""Lists the time model's constants that are set by hand. The fitted ones are in constants.json.

Each comment ends with the source: a specification, another program's code, some runs, or a judgement. The fit corrects
the ideal times that the first three sections give, so fit again after changing one of those.
"""

from typing import NamedTuple

# ---- Any kernel

LATENCY_SECONDS = 2e-6  # the unit of a kernel's fixed time, which the fit scales. Judgement
OVERLAP_SHARPNESS = 2.5  # how sharply the longer of compute and memory hides the other. Judgement
# No correction makes a kernel faster than this share of its ideal compute time. Winograd's method saves work in a
# convolution, and the ideal time of a kernel that only streams is no more than a unit. Judgement
COMPUTE_FLOORS = {"matmul": 0.9, "attention": 1, "convolution": 0.4, "depthwise": 0.3, "streaming": 0, "fused": 0}
MEMORY_FLOOR = 0.8  # the same for its memory time, before that is held to the bus's rate. Judgement
USABLE_L2_SHARE = 0.5  # the rest holds other data. Judgement
# Watts for each fp32 TFLOP/s, and the clock in MHz, on the highest-powered GPU of each capability. A slower clock needs
# less voltage, and so fewer watts in proportion. One with fewer still cannot hold its clock.
# Specifications, in gpus.toml
FULL_POWER = {
    **{60: (26.2, 1329), 61: (22.0, 1582), 70: (19.1, 1530), 75: (18.6, 1545), 80: (20.5, 1410)},
    **{86: (9.8, 1695), 89: (5.45, 2520), 90: (10.5, 1980), 100: (13.4, 1965), 120: (5.5, 2407)},
}
FULL_POWER[103] = FULL_POWER[100]  # the B300 has the B200's SMs
# A GeForce of these generations has the power to run above its stated boost clock: an RTX 4090 holds about 2,720 MHz,
# and is sold as 2,520. Judgement, made with the errors on a left-out RTX 4090 in view
GEFORCE_BOOST = {89: 1.08, 120: 1.08}
# These chips' watts are sized for their tensor cores, and other kernels draw this share. Set from NeuSight's fp32
# products, which reach the same rate on A100s of 250 W and of 300 W
PLAIN_POWER_SHARE = {70: 0.65, 80: 0.65}

# ---- Products, convolutions and attention

# Output tiles that a library can pick from, with the share of the peak rate that each one's reuse of data allows.
# Judgement
TILES = ((128, 128, 1.0), (128, 64, 0.92), (64, 64, 0.8), (128, 32, 0.7), (64, 32, 0.55), (64, 16, 0.4))
K_STEP = 32  # a tile's depth. Judgement
LEAST_K_PER_SPLIT = 256  # of a product that is split along its depth to fill the SMs. Judgement
MATRIX_CACHE_SAVING = 0.6  # of the memory time, for operands in the L2 cache. Judgement
# FlashAttention-2 and the efficient kernel predate these cards' matrix instructions. Judgement, after Shah et al.,
# FlashAttention-3
OLD_ATTENTION_RATE = {90: 0.6, 100: 0.3}
# torch's own depthwise kernel loads both factors of each multiply-add, so its loads set its rate. Judgement
DEPTHWISE_MULTIPLY_ADDS_PER_SM_CYCLE = 16
# Narrow loads cannot feed fast tensor cores: with 4-byte loads, and with 2-byte ones. Set to give the quarter of a
# step that padding GPT-2's vocabulary saves on an A100; no measurement covers large misaligned products
MISALIGNED_FLOPS_PER_SM_CYCLE = (1200, 700)
# torch runs fp8 products with a scale for each row in a CUTLASS kernel, at this share of cuBLAS's rate. Set from the
# gap between torchao's rowwise and other recipes on whole steps
ROWWISE_RATE = 0.8
# Over long sequences, the backward of FlashAttention-2 and later runs at nearly forward's rate. Set from whole steps
# of Qwen3 at 8k to 64k tokens
SLOWDOWN_FADES_KEYS = (16_384, 65_536)
LEAST_SLOWDOWN = 0.15
# AMD's cards were timed only in fp32. This keeps an MI300X's large 16-bit products under half of its peak. Judgement
SUSTAINED_SLOWDOWN: dict[int | None, float] = {None: 1.4}
# The fit knows these chips almost only from short timings of single kernels. Training's tensor-core kernels take this
# much longer, probably since the clock falls at the power limit. Set from whole steps of Megatron on B200s
TRAINING_SLOWDOWN = SUSTAINED_SLOWDOWN | {100: 1.12, 103: 1.12}

# ---- Memory-bound kernels

# The passes that a style of kernel makes over its input beyond the first. Judgement, from each algorithm
REREADS = {
    **dict.fromkeys(("batch_norm", "group_norm", "layer_norm_backward", "softmax_backward", "pool_backward"), 1),
    "batch_norm_backward": 2,
    "sort": 6,
}
ELEMENTS_PER_SM_CYCLE = 8  # the unit of compute time, which the fit scales. Judgement
NORM_BLOCK_ELEMENTS = 512  # a layer norm gives each row a block of 128 threads that load 4 each. Judgement
LONGEST_WARP_SOFTMAX = 1024  # up to here a warp takes a row, which is padded to a power of two. Judgement
THREADS_PER_SM = 1024  # that run at once. Judgement
SERIAL_STEP_SECONDS = 2e-7  # one round of a thread's loop over memory. Judgement
STREAMING_CACHE_SAVING = 0.5  # of the memory time, for bytes in the L2 cache. Judgement

# ---- The host, in units of one ordinary eager op. The unit is fitted or calibrated; all of these are judgements

VIEW_COST = 0.25
MODULE_COST = 0.6
LIBRARY_COSTS = {"matmul": 1.6, "convolution": 3.0, "attention": 3.0, "communication": 4.0, "norm": 1.5}
FURTHER_LAUNCH_COST = 0.35  # from inside one op, with no Python in between
QUANTIZATION_COST = 6.0  # bitsandbytes prepares each product in Python
TRITON_COST = 6  # one launch from Triton's Python
SWEEP_COST, FOREACH_COST = 2, 0.15  # for each sweep of an optimizer, and for each tensor in it
AUTOGRAD_COST = 1.3  # as a factor, for an op that is recorded or run by the engine
COMPILED_COST = 0.7  # as a factor

# ---- Scans. None was measured: all of these are judgements from the kernels' source


class Scan(NamedTuple):
    """What an op does besides its FLOPs. A loop's launches and host time are those of one round."""

    launches: int
    passes: float  # over its operands and its scratch
    host_units: float
    round_seconds: float = 0  # for each token or chunk, which must wait for the one before


SCANS = {
    "causal_conv": Scan(1, 1, 4),
    "causal_conv_backward": Scan(3, 1.5, 8),
    "causal_conv_step": Scan(1, 1, 3),
    "selective_scan": Scan(1, 1, 4),
    "selective_scan_backward": Scan(7, 1.5, 8),
    "selective_scan_step": Scan(1, 1, 1.5 * TRITON_COST),
    "ssd_states": Scan(3, 1.5, 3 * TRITON_COST, 1e-6),
    "ssd_output": Scan(2, 1.5, 2 * TRITON_COST),
    "ssd_states_backward": Scan(3, 1.5, 3 * TRITON_COST, 1e-6),
    "ssd_output_backward": Scan(16, 4, 10 * TRITON_COST),
    "delta_rule": Scan(7, 2, 7 * TRITON_COST, 2e-6),
    "delta_rule_backward": Scan(8, 2.5, 8 * TRITON_COST, 4e-6),
    "delta_rule_step": Scan(1, 1, 1.5 * TRITON_COST),
    "mlstm": Scan(5, 2, 3 * TRITON_COST, 2e-6),
    "mlstm_backward": Scan(16, 3, 8 * TRITON_COST, 4e-6),
    "wkv": Scan(1, 1, 8, 3e-7),
    "wkv_backward": Scan(1, 2, 8, 6e-7),
    "recurrence_loop": Scan(6, 6, 7),
    "recurrence_loop_backward": Scan(14, 2, 15),
    "block_attention_loop": Scan(12, 4, 21),
    "block_attention_loop_backward": Scan(26, 4, 36),
}
SCAN_MATRIX_RATE_SHARE = 0.3  # of the peak, with a chunk's small tiles
SELECTIVE_FLOPS_PER_SM_CYCLE = 8  # each multiply-add needs an exponential and a step of a parallel scan
SLICE_GRADIENT_PASSES = 11  # over a whole operand, in every round of a loop's backward

# ---- Links and the host's memory. Collectives within a node are fitted

NETWORK_LATENCY_SECONDS = 20e-6  # for each node that a collective visits. Judgement
NETWORK_EFFICIENCY = 0.8  # Judgement
# A node's network when none is stated: one 100 Gb/s port, or InfiniBand for each GPU as in DGX A100 and DGX H100
ETHERNET_GBS, A100_PORT_GBS, LATER_PORT_GBS = 12.5, 25, 50
PCIE_3_GBS = 15.75  # each generation doubles it. Specification: 16 lanes of 8 GT/s, with 128 bits in 130
PCIE_EFFICIENCY = 50 / 63  # torch's compiler assumes 50 GB/s for copies (cpu_gpu_bw), where PCIe 5 carries 63
CHANNEL_GBS = 25.6  # Specification of DDR4-3200: 8 bytes at 3,200 MT/s
DESKTOP_CHANNELS, SOCKET_CHANNELS = 2, 8  # of an ordinary host. Judgement
HOST_MEMORY_EFFICIENCY = 0.75  # the share of the channels' rate that a streaming loop gets. Judgement
CORE_GBS = 10.0  # what one core can move. Judgement
# DeepSpeed states that its CPU Adam is 5 to 7 times as fast as torch's, which moves about 3 times the bytes
TORCH_CPU_SLOWDOWN = 2

# ---- Calibration. All of these are judgements

PROBE_MAIN_SHARE = 0.2  # a probe corrects the kernels that take at least this share of its time
PROBE_LEAST_DEVICE_SHARE = 0.3  # a probe is ignored if the device took less than this share of its time
PROBE_REACH = 2.5  # how far a probe's error carries, where 1 is a factor of e in one size
PROBE_NOISE = 0.08  # a probe's own variance, as a share of the variance among probes

# ---- Widths of the range, as natural logarithms: 0.4 is about half as much again. Judgements, but for the last

# Each of these applies to its share of the step's time.
SHARE_WIDTHS = {
    "host": 0.35,
    "pcie": 1.0,
    "network": 0.45,
    "nvlink": 0.25,
    "offload": 0.7,
    "kernels": 0.5,
    "scans": 0.9,
    "fast_memory": 0.4,
}
MEASURED_BYTES_PER_SM_CYCLE = 14  # just above an A100's and an H100's, the most on which stock models were timed
HIDDEN_SHARE_AT_RISK = 0.3  # of a copy or a collective that is hidden here, and would show on a slower link
# A factor on the two fitted widths. The runs that set them are mostly of image models on three cards, and the model's
# features were chosen with their errors in view
FITTED_WIDTH_MARGIN = 1.45
WARNED_WIDTH = 0.08
COMPILED_TRAINING_WIDTH = 0.2
UNCHECKED_CARD_WIDTH = 0.06
CALIBRATED_WIDTH = 0.2
AMD_WIDTH = 0.25
PIPELINE_WIDTH = 0.1
TRAINER_WIDTH = 0.12  # Set so that the range holds 4 in 5 of the development rows of benchmarks/training.py
