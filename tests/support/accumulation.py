"""Trainings as a user would write them. Under --solo, each gives one PC's result."""

OWN_LOOP = """
import os, time, zlib, nbdist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

class Net(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16, bias=False), norm, nn.Dropout(dropout))
        self.head, self.rare, self.never = nn.Linear(16, 2), nn.Linear(16, 2), nn.Linear(1, 1)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return (self.rare if x[0, 0] > 1 else self.head)(hidden)

class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)

def build(norm=None, dropout=0.0, stream=False):
    global rows, loader, model, ema, optimizer, scheduler, losses, taken
    torch.manual_seed(0)
    inputs = torch.randn(90, 8)
    rows = TensorDataset(inputs, inputs[:, :2] * 2)
    loader = DataLoader(Stream(), 4) if stream else DataLoader(rows, 4, shuffle=True)
    model = Net(norm or nn.Identity(), dropout).to(device)
    ema = [it.detach().clone() for it in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    losses, taken = [], 0

def train(epochs=2, each=lambda: None, scaler=None):
    global taken
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    for _ in range(epochs):
        for step in nbdist.together(loader, model, optimizer, scheduler, accumulate=6):
            for x, y in step:
                taken += 1
                each()
                with torch.autocast(device.type, torch.float16, scaler.is_enabled()):
                    loss = nn.functional.mse_loss(model(x.to(device)), y.to(device)) / len(step)
                scaler.scale(loss).backward()
                step.add(loss)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer); scaler.update(); scheduler.step(); optimizer.zero_grad()
            for average, weight in zip(ema, model.parameters()):
                average.lerp_(weight.detach(), 0.1)
            losses.append(step.total)

def state():
    tensors = [it.cpu().to_dense() for it in (*model.state_dict().values(), *ema)]
    return torch.tensor(losses), torch.cat([it.float().flatten() for it in tensors])

def fingerprint():
    return zlib.crc32(repr([it.tolist() for it in model.parameters()]).encode())
"""

TRAINER = """
from tests.support.libraries import preload; preload("transformers.trainer", "peft")
import os, glob, time, warnings, nbdist, peft, transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

def tiny():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)

def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

def ragged(count):
    draws = torch.Generator().manual_seed(count)
    rows = (torch.randint(3, 50, (4 + at % 7,), generator=draws) for at in range(count))
    return [{"input_ids": it.tolist(), "labels": it.tolist()} for it in rows]

def pad(items):
    padded = lambda key, value: torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(it[key]) for it in items], True, value)
    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}

def settings(folder, **changes):
    return dict(
        output_dir=folder, per_device_train_batch_size=2, per_device_eval_batch_size=2,
        gradient_accumulation_steps=4, num_train_epochs=2, learning_rate=0.02, logging_steps=1,
        save_strategy="no", optim="adamw_torch", dataloader_pin_memory=False, bf16=False) | changes

def make(folder, data=None, callbacks=None, model=None, **changes):
    return Trainer(
        model or lora(tiny()), TrainingArguments(**settings(folder, **changes)), pad,
        train_dataset=data or ragged(27), eval_dataset=ragged(37), callbacks=callbacks,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=lambda it: {"rows": len(it[0]), "sum": float(it[0].sum())})

def result(trainer):
    history = [
        {name: float(it) for name, it in line.items() if "time" not in name and "_per_" not in name}
        for line in trainer.state.log_history]
    weights = [it.detach().cpu().flatten() for it in trainer.model.parameters() if it.requires_grad]
    return history, torch.cat(weights)

def same(one, other):
    torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-4)
"""

LIGHTNING = """
from tests.support.libraries import preload; preload("lightning")
import glob, lightning, torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection({
            "precision": torchmetrics.Precision("multiclass", num_classes=3, average="macro"),
            "recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro")})
        self.seen, self.history = [], []

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("loss", loss, on_epoch=True)
        self.seen.append(index)
        return loss

    def validation_step(self, batch, index):
        logits = self.net(batch[0])
        self.scores.update(logits, batch[1])
        self.log("val", nn.functional.cross_entropy(logits, batch[1]))
        self.seen.append(index)

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()

    def on_train_batch_end(self, output, *_):
        logged = {name: float(it) for name, it in self.trainer.callback_metrics.items()}
        self.history.append(logged | {"output": float(output["loss"])})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

def fit(folder, epochs, resume=None, each=lambda trainer: None, **settings):
    torch.manual_seed(0)
    inputs = torch.randn(90, 4)
    data, module = TensorDataset(inputs, inputs[:, :3].argmax(1)), Classifier()
    trainer = lightning.Trainer(
        max_epochs=epochs, accumulate_grad_batches=5, gradient_clip_val=0.5, log_every_n_steps=1,
        logger=CSVLogger(folder), enable_model_summary=False, **settings,
        callbacks=[EarlyStopping("val"), ModelCheckpoint(folder, "best", monitor="val")])
    module.net.register_forward_hook(lambda *_: each(trainer))
    loaders = DataLoader(data, 4, shuffle=not resume), DataLoader(data, 5)
    trainer.fit(module, *loaders, ckpt_path=resume)
    if resume:
        module.history += trainer.validate(module, loaders[1], "best", verbose=False)
    return module.history, module.seen, module.state_dict()
"""
