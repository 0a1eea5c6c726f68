"""ResNet-50 at 224 px."""

import torch
from loop import Workload, main
from torch.nn import functional as F
from torchvision.models import resnet50

WORKLOAD = Workload(
    default_size=32,
    samples=12_800,
    make_model=resnet50,
    make_dataset=lambda samples: [{"image": torch.zeros(3, 224, 224), "label": 0}] * samples,
    loss=lambda model, batch: F.cross_entropy(model(batch["image"]), batch["label"]),
)

if __name__ == "__main__":
    main(WORKLOAD)
