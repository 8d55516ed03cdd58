"""Trains a translation model in a loop of its own under accelerate, with accumulation, and saves and loads its state.

Options: --gpu l4
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForSeq2SeqLM, get_scheduler

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
set_seed(0)
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
rows = [{"input_ids": torch.randint(9000, (128,)), "labels": torch.randint(9000, (32,))} for _ in range(128)]
loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True, pin_memory=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
schedule = get_scheduler("linear", optimizer, num_warmup_steps=1, num_training_steps=8)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
model.train()
for number, batch in enumerate(loader):
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    accelerator.print(accelerator.gather_for_metrics(loss.detach()).mean().item())
    if number == 1:
        accelerator.save_state("state")
        accelerator.load_state("state")
        accelerator.unwrap_model(model).generate(batch["input_ids"], max_new_tokens=40, num_beams=2)
