"""An ordinary training script, which uses a GPU if there is one. `overhead.py` times it."""

import os
import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 64), nn.ReLU(), nn.Linear(64, 10)),
    "convnet": lambda: nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ),
    "transformer": lambda: nn.Sequential(
        *(nn.Flatten(1, 2), nn.Linear(16, 64), nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)),
        *(nn.Flatten(), nn.Linear(48 * 64, 10)),
    ),
}


def main(name: str, epochs: int) -> None:
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    data = TensorDataset(torch.randn(2048, 3, 16, 16), torch.randint(10, (2048,)))
    loader = DataLoader(data, batch_size=32, shuffle=True, pin_memory=has_gpu)
    model = MODELS[name]().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(enabled=has_gpu)
    for epoch in range(epochs):
        total = 0.0
        for images, labels in loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            optimizer.zero_grad()
            with torch.autocast(device, enabled=has_gpu):
                loss = nn.functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "checkpoint.pt")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
            checkpoint = torch.load(path, map_location=device)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
