"""usage: lightning_module.py [FOLDER]"""

import os
import sys

import common
import dtrain
import lightning
import torch
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.validations = common.Net(), 0

    def training_step(self, batch):
        common.at_step(self.global_step)
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.validations += not self.trainer.sanity_checking
        self.log("val", self.net(**batch)["loss"], sync_dist=True)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["validations"] = self.validations

    def on_load_checkpoint(self, checkpoint):
        self.validations = checkpoint["validations"]


common.seed()
module = Module()
trainer = lightning.Trainer(
    accelerator=common.DEVICE,
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    strategy="ddp",
    max_epochs=4,
    accumulate_grad_batches=2,
    val_check_interval=0.5,
    logger=False,
    callbacks=[lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.5)],
)
if "UNPROTECTED" not in os.environ:
    dtrain.protect(trainer, *sys.argv[1:])
trainer.fit(module, DataLoader(common.Data(), 3, shuffle=True), DataLoader(common.Data(6), 3))
rate = trainer.optimizers[0].param_groups[0]["lr"]
common.print_bits(module, trainer.global_step, trainer.current_epoch, module.validations, rate)
