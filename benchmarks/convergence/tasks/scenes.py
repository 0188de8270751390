"""Finding digits in a picture that has several: a detector, and two segmenters."""

import random
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import (
    AutoBackbone,
    AutoModel,
    AutoModelForObjectDetection,
    UperNetConfig,
    UperNetForSemanticSegmentation,
)
from transformers.modeling_outputs import SemanticSegmenterOutput

from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.pictures import as_pixels, enlarged, hold_norms, read_digits
from benchmarks.convergence.tasks.task import Task
from benchmarks.workloads import Batch
from loraga.statistics.batches import moved

BACKGROUND = 10  # after the ten digits


class Placed(NamedTuple):
    row: list[int]  # its pixels, and then its label
    top: int
    left: int
    size: int

    @property
    def box(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.size), slice(self.left, self.left + self.size)


class Scenes(Task):
    """A picture has `longest` pixels a side, and a digit in one to four of its quarters. Digits recur among
    the training pictures, but those of the held-out and the test pictures are their own."""

    TRAINING_PICTURES, DIGITS_KEPT_APART = 4096, 300

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        digits, draw, apart = read_digits(data), random.Random(0), self.DIGITS_KEPT_APART

        def scenes(count: int, pool: list[list[int]]) -> list[list[Placed]]:
            return [_scene(pool, setting.longest // 2, draw) for _ in range(count)]

        train = scenes(setting.tune_rows, digits[:apart]) + scenes(
            self.TRAINING_PICTURES, digits[apart:-apart]
        )
        super().__init__(setting, device, train, scenes(setting.test_rows, digits[-apart:]))

    def batches(self, rows: list[Any]) -> list[Batch]:
        parts = self._parts(rows)
        batches = ({"pixel_values": self._pixels(part), "labels": self._labels(part)} for part in parts)
        return [moved(batch, torch.device(self.device)) for batch in batches]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss

    def _pixels(self, scenes: list[list[Placed]]) -> Tensor:
        grey = torch.zeros(len(scenes), 1, self.setting.longest, self.setting.longest)
        for picture, scene in zip(grey, scenes, strict=True):
            for digit in scene:
                picture[0][digit.box] = enlarged(torch.tensor([digit.row]), digit.size)[0, 0]
        return as_pixels(grey)

    @abstractmethod
    def _labels(self, scenes: list[list[Placed]]) -> Any: ...


def _scene(pool: list[list[int]], half: int, draw: random.Random) -> list[Placed]:
    scene = []
    for quarter in draw.sample(range(4), draw.randint(1, 4)):
        size = draw.randint(2 * half // 3, half)
        top, left = (half * place + draw.randint(0, half - size) for place in divmod(quarter, 2))
        scene.append(Placed(draw.choice(pool), top, left, size))
    return scene


class Detection(Scenes):
    """The loss is the detector's own, of the classes and the boxes. DETR's backbone needs timm."""

    model_class = AutoModelForObjectDetection

    def _labels(self, scenes: list[list[Placed]]) -> list[dict[str, Tensor]]:
        def box(digit: Placed) -> list[float]:
            return [digit.left + digit.size / 2, digit.top + digit.size / 2, digit.size, digit.size]

        return [
            {
                "class_labels": torch.tensor([digit.row[-1] for digit in scene]),
                "boxes": torch.tensor(list(map(box, scene))) / self.setting.longest,
            }
            for scene in scenes
        ]

    def _pretrained(self, **options: Any) -> Any:
        return super()._pretrained(num_labels=10, ignore_mismatched_sizes=True, **options)


class Segmentation(Scenes):
    """Each pixel of a digit's box has its class."""

    def _labels(self, scenes: list[list[Placed]]) -> Tensor:
        labels = torch.full((len(scenes), self.setting.longest, self.setting.longest), BACKGROUND)
        for picture, scene in zip(labels, scenes, strict=True):
            for digit in scene:
                picture[digit.box] = digit.row[-1]
        return labels


class PatchSegmentation(Segmentation):
    def model(self) -> Any:
        return _PatchClassifier(AutoModel.from_pretrained(self.setting.model)).to(self.device)


class _PatchClassifier(nn.Module):
    """A user's own module: a vision transformer, and a 1 x 1 convolution over its patches."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.classifier = nn.Conv2d(backbone.config.hidden_size, BACKGROUND + 1, 1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> SemanticSegmenterOutput:
        patches = self.backbone(pixel_values, interpolate_pos_encoding=True).last_hidden_state[:, 1:]
        grid = rearrange(patches, "n (h w) c -> n c h w", h=round(patches.shape[1] ** 0.5))
        logits = nn.functional.interpolate(self.classifier(grid), labels.shape[1:], mode="bilinear")
        return SemanticSegmenterOutput(loss=nn.functional.cross_entropy(logits, labels), logits=logits)


class DecoderSegmentation(Segmentation):
    """A whole new decoder, whose BatchNorm trains. The backbone's is held."""

    def model(self) -> Any:
        backbone = AutoBackbone.from_pretrained(self.setting.model, out_indices=[1, 2, 3, 4])
        sizes = {"hidden_size": 64, "pool_scales": [1, 2], "num_labels": BACKGROUND + 1}
        model = UperNetForSemanticSegmentation(
            UperNetConfig(backbone_config=backbone.config, use_auxiliary_head=False, **sizes)
        )
        model.backbone = hold_norms(backbone)
        return model.to(self.device)
