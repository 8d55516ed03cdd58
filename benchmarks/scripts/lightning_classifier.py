"""Fine-tunes a pretrained ResNet with Lightning's Trainer, or with --fabric in a loop. It needs lightning.

Options: --gpu a10g
"""

import sys

import lightning
import torch
import torchmetrics
import torchvision
from torch.nn.functional import cross_entropy


class Classifier(lightning.LightningModule):
    def __init__(self, rate=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.network = torchvision.models.resnet18(weights="DEFAULT")
        self.network.fc = torch.nn.Linear(512, 10)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, _):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        self.accuracy(self.network(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


rows = torch.utils.data.TensorDataset(torch.randn(64, 3, 128, 128), torch.randint(10, (64,)))
loader = torch.utils.data.DataLoader(rows, batch_size=32, num_workers=1, pin_memory=True)
if "--fabric" in sys.argv:
    fabric = lightning.Fabric(accelerator="cuda", precision="bf16-mixed")
    fabric.launch()
    with fabric.init_module():
        network = Classifier().network
    network, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.1, momentum=0.9))
    for _ in range(3):
        for images, labels in fabric.setup_dataloaders(loader):
            optimizer.zero_grad()
            fabric.backward(cross_entropy(network(images), labels))
            optimizer.step()
        fabric.save("last.ckpt", {"network": network, "optimizer": optimizer})
        fabric.load("last.ckpt", {"network": network, "optimizer": optimizer})
else:
    best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = lightning.Trainer(max_epochs=1, precision="16-mixed", gradient_clip_val=1.0, callbacks=[best])
    trainer.fit(Classifier(), loader, loader)
    trainer.validate(Classifier.load_from_checkpoint(best.best_model_path), loader)
