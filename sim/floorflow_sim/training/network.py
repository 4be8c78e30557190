"""The convolutional network that predicts a heatmap of heads, its training loop and its export."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from floorflow_edge.vision.detection.heatmap import INPUT_TENSOR_NAME, OUTPUT_TENSOR_NAME
from floorflow_edge.vision.detection.top_view import CHANNEL_COUNT

from .dataset import (
    CROP_SIZE_CELLS,
    QUANTIZATION_SCALE,
    TrainingBatch,
    TrainingExample,
    sample_batch,
)

STEM_CHANNELS = 32  # On 12.5 cm cells.
BLOCK_CHANNELS = 48  # On 25 cm cells.
RESIDUAL_BLOCK_COUNT = 4
BATCH_SIZE = 48
LEARNING_RATE = 7e-3
WARMUP_STEPS = 100
RESAMPLE_INTERVAL_STEPS = 100
OFFSET_LOSS_WEIGHT = 0.5  # Low, since detection is harder and matters more than localization.
OFFSET_SCALE_METERS = 0.2  # The offset for a raw output of 1.


def _build_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    """Build a padded convolution followed by batch normalization."""
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class HeatmapNetwork(nn.Module):
    """A residual network from a top view to head scores and offsets, at half the resolution.

    Nearly all computation is on 25 cm cells. Hidden channel counts are multiples of 16, for SIMD.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _build_conv_bn(CHANNEL_COUNT, STEM_CHANNELS, 3, 2),
            nn.ReLU(True),
            _build_conv_bn(STEM_CHANNELS, BLOCK_CHANNELS, 3, 2),
            nn.ReLU(True),
        )
        self.residual_blocks = nn.ModuleList(
            nn.Sequential(
                _build_conv_bn(BLOCK_CHANNELS, BLOCK_CHANNELS, 3),
                nn.ReLU(True),
                _build_conv_bn(BLOCK_CHANNELS, BLOCK_CHANNELS, 1),
            )
            for _ in range(RESIDUAL_BLOCK_COUNT)
        )
        self.output_head = nn.Sequential(nn.Conv2d(BLOCK_CHANNELS, 12, 1), nn.PixelShuffle(2))

    def compute_raw_outputs(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, shape (n, 1, y, x), and the offsets in meters, shape (n, 2, y, x)."""
        features = self.stem(grids)
        for block in self.residual_blocks:
            features = (features + block(features)).relu_()
        output = self.output_head(features).float()
        # Heads are rare, so a prior bias of -4 starts the scores near zero.
        return output[:, :1] - 4, output[:, 1:] * OFFSET_SCALE_METERS

    def forward(self, grids: Tensor) -> Tensor:
        """Return the channels (score, x offset, y offset), shape (n, 3, rows / 2, columns / 2)."""
        logits, offsets = self.compute_raw_outputs(grids)
        return torch.cat([logits.sigmoid(), offsets], dim=1)


def fit_network(examples: Sequence[TrainingExample], step_count: int, seed: int) -> HeatmapNetwork:
    """Train a network, with Muon for the hidden convolution kernels and AdamW for the rest.

    The learning rate warms up and then decays linearly. Sets torch's global seed and thread count.
    """
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # Makes the summation order, and so the weights, core-independent.
    network = HeatmapNetwork()
    rng = np.random.default_rng(seed)
    network.to(memory_format=torch.channels_last).train()
    kernels = [
        parameter
        for parameter in [*network.stem.parameters(), *network.residual_blocks.parameters()]
        if parameter.ndim == 4
    ]
    # Muon requires matrices, so it gets views that share the kernels' memory.
    matrices = [nn.Parameter(_flatten_kernel(kernel.data)) for kernel in kernels]
    other_parameters = [
        parameter
        for parameter in network.parameters()
        if all(parameter is not kernel for kernel in kernels)
    ]
    optimizers = [
        torch.optim.Muon(
            matrices, LEARNING_RATE, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(other_parameters, LEARNING_RATE, weight_decay=0, fused=True),
    ]
    # Hard example mining: most crops are easy, so sample by each example's moving average loss.
    average_losses = np.ones(len(examples))
    for step in track(range(step_count), "Fitting the net"):
        if step % RESAMPLE_INTERVAL_STEPS == 0:
            weights = np.sqrt(average_losses) + np.sqrt(average_losses).mean() / 3
            schedule = rng.choice(
                len(examples), (RESAMPLE_INTERVAL_STEPS, BATCH_SIZE), p=weights / weights.sum()
            )
        indices = schedule[step % RESAMPLE_INTERVAL_STEPS]
        losses = _compute_losses(network, sample_batch([examples[i] for i in indices], rng))
        network.zero_grad()
        losses.mean().backward()  # type: ignore[no-untyped-call]
        average_losses[indices] += 0.3 * (losses.detach().numpy() - average_losses[indices])
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = None if kernel.grad is None else _flatten_kernel(kernel.grad)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(
                (step + 1) / WARMUP_STEPS, 1 - step / step_count
            )
            optimizer.step()
    return network


def _flatten_kernel(kernel: Tensor) -> Tensor:
    """View a channels-last convolution kernel as a matrix with one row per output channel."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def _compute_losses(network: HeatmapNetwork, batch: TrainingBatch) -> Tensor:
    """Return each crop's loss: binary cross-entropy on the heatmap plus smooth L1 on offsets."""
    # Without hardware support, bfloat16 is ten times slower than float32.
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    grids = torch.from_numpy(batch.grids).permute(0, 3, 1, 2)
    grids = grids.to(torch.bfloat16 if has_bfloat16 else torch.float32).mul_(1 / QUANTIZATION_SCALE)
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
        logits, offsets = network.compute_raw_outputs(grids)
    target_heatmaps = torch.from_numpy(batch.target_heatmaps)
    target_offsets = torch.from_numpy(batch.target_offsets)
    heatmap_losses = functional.binary_cross_entropy_with_logits(
        logits[:, 0], target_heatmaps, reduction="none"
    )
    offset_losses = functional.smooth_l1_loss(
        offsets, target_offsets.nan_to_num(), reduction="none", beta=0.08
    )
    return (
        (heatmap_losses * (target_heatmaps >= 0)).sum((1, 2))
        + OFFSET_LOSS_WEIGHT * (offset_losses * ~target_offsets.isnan()).sum((1, 2, 3))
    ) / 10


def export_onnx(network: HeatmapNetwork) -> bytes:
    """Serialize `network` as ONNX, with dynamic rows and columns. Leaves it in evaluation mode."""
    axis_names = {2: "rows", 3: "columns"}
    buffer = io.BytesIO()
    torch.onnx.export(
        network.to(memory_format=torch.contiguous_format).eval(),
        (torch.zeros(1, CHANNEL_COUNT, CROP_SIZE_CELLS, CROP_SIZE_CELLS),),
        buffer,  # type: ignore[arg-type]
        input_names=[INPUT_TENSOR_NAME],
        output_names=[OUTPUT_TENSOR_NAME],
        dynamic_axes={
            INPUT_TENSOR_NAME: axis_names,
            OUTPUT_TENSOR_NAME: {axis: f"half_{name}" for axis, name in axis_names.items()},
        },
        opset_version=17,
        dynamo=False,
    )
    return buffer.getvalue()
