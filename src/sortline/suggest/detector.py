"""A tiny proposal network that separates touching items, trained in seconds on copy-paste scenes."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional

from sortline.ops.boxes import box_iou, clip_boxes, compute_nms_keep_mask, small_box_iou
from sortline.structures.detections import Detections
from sortline.suggest.scenes import OUTPUT_STRIDE_PX, CrowdedSceneGenerator
from sortline.system.progress import track_progress

ITEM_SIZE_PX = 22  # frames are scaled so that this is the square root of the median item area
TRAIN_STEP_COUNT = 700
BATCH_SIZE = 12
HIDDEN_CHANNELS = 32
LEARNING_RATE = 0.01
SCORE_THRESHOLD = 0.5
NMS_IOU_THRESHOLD = 0.45  # for the proposals of `suggest` only
NMS_CONTAINMENT_THRESHOLD = 0.8


def _build_conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class TinyProposalNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _build_conv_block(3, 16, stride=2), _build_conv_block(16, HIDDEN_CHANNELS, stride=2)
        )
        self.blocks = nn.ModuleList(
            _build_conv_block(HIDDEN_CHANNELS, HIDDEN_CHANNELS, dilation=dilation)
            for dilation in (1, 2, 3, 1)
        )
        self.head = nn.Conv2d(HIDDEN_CHANNELS, 5, 1)

    def forward(self, images: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Map RGB `images` of shape (N, height, width, 3) to centerness logits and box distances.

        Their shapes are (N, rows, columns) and (N, 4, rows, columns). Distances are in pixels.
        """
        hidden = self.stem(torch.from_numpy(images).permute(0, 3, 1, 2).float() / 128 - 1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        output = self.head(hidden)
        return output[:, 0] - 2, (output[:, 1:] + 1) * ITEM_SIZE_PX / 2

    @torch.inference_mode()
    def predict_boxes(self, frame: np.ndarray) -> Detections:
        logits, distances = self(frame[None])
        scores = logits[0].sigmoid().numpy()
        rows, columns = np.nonzero(scores > SCORE_THRESHOLD)
        order = np.argsort(-scores[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        centers = np.column_stack([columns, rows] * 2) * OUTPUT_STRIDE_PX + OUTPUT_STRIDE_PX // 2 + 0.5
        boxes = centers + distances[0].numpy()[:, rows, columns].T.clip(1) * [-1, -1, 1, 1]
        boxes = clip_boxes(boxes, *frame.shape[1::-1])
        # Keep only local maxima: cells at the ends of a long item may predict separate boxes, but are not peaks.
        keep_indices = np.flatnonzero((scores == ndimage.maximum_filter(scores, 3))[rows, columns])
        peaks = boxes[keep_indices]
        keep_indices = keep_indices[
            compute_nms_keep_mask(
                (box_iou(peaks, peaks) > NMS_IOU_THRESHOLD)
                | (small_box_iou(peaks, peaks) > NMS_CONTAINMENT_THRESHOLD)
            )
        ]
        votes = (box_iou(boxes[keep_indices], boxes) > 0.7) * scores[rows, columns]
        averaged = votes @ boxes / votes.sum(axis=1, keepdims=True)
        return Detections.from_arrays(
            averaged, np.zeros(len(keep_indices)), scores[rows, columns][keep_indices]
        )


def train_proposal_network(
    scene_generator: CrowdedSceneGenerator, step_count: int = TRAIN_STEP_COUNT
) -> TinyProposalNetwork:
    torch.manual_seed(0)
    proposal_network = TinyProposalNetwork().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(proposal_network.parameters(), LEARNING_RATE, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=step_count, pct_start=0.1
    )
    for _ in track_progress(range(step_count), "Learning the items", step_count):
        images, targets = zip(*(scene_generator.generate_sample() for _ in range(BATCH_SIZE)), strict=True)
        centerness = torch.from_numpy(np.stack([target.centerness for target in targets]))
        distances = torch.from_numpy(np.stack([target.distances for target in targets]))
        valid_mask = torch.from_numpy(np.stack([target.valid_mask for target in targets]))
        logits, predicted = proposal_network(np.stack(images))
        score_loss = functional.binary_cross_entropy_with_logits(
            logits, centerness, valid_mask.float(), reduction="sum"
        )
        box_loss = ((predicted - distances).abs().sum(dim=1) * centerness).sum() / ITEM_SIZE_PX
        optimizer.zero_grad()
        ((score_loss + box_loss) / (centerness.sum() + 1)).backward()
        optimizer.step()
        scheduler.step()
    return proposal_network.eval()
