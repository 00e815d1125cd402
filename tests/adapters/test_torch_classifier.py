import pytest

from tests.support.pictures import labelled_crops

torch = pytest.importorskip("torch")
Loader = pytest.importorskip("shardstream.torch").Loader


def test_a_classifier_learns_from_a_folder_of_images(tmp_path):
    train, test = labelled_crops(tmp_path)
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 4))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def logits(batch):
        return model(batch["image"].permute(0, 3, 1, 2) / 64 - 2)

    def accuracy():
        right = [logits(batch).argmax(1) == batch["label"] for batch in Loader(test, workers=0)]
        return torch.cat(right).float().mean().item()

    before = accuracy()
    with Loader(train, workers=1) as loader:
        for _ in range(6):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits(batch), batch["label"]).backward()
                optimizer.step()
    after = accuracy()
    print(f"Accuracy went from {before:.2f} to {after:.2f}.")
    assert before < 0.5 < 0.8 < after
