"""Fine-tunes a text classifier with transformers' Trainer, evaluates it, and keeps the best checkpoint.

Options: --gpu t4
"""

import numpy as np
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
)

NAME = "distilbert/distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = Dataset.from_dict({"text": ["a fine film " * (1 + n % 40) for n in range(64)], "label": [0, 1, 2, 1] * 16})
rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
arguments = TrainingArguments(
    "classifier",
    per_device_train_batch_size=16,
    fp16=True,
    eval_strategy="steps",
    eval_steps=1,
    save_steps=1,
    save_total_limit=1,
    logging_steps=1,
    load_best_model_at_end=True,
    max_steps=2,
)
trainer = Trainer(
    AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=3),
    arguments,
    train_dataset=rows,
    eval_dataset=rows.select(range(16)),
    data_collator=DataCollatorWithPadding(tokenizer),
    compute_metrics=lambda seen: {"accuracy": float(np.mean(seen.predictions.argmax(-1) == seen.label_ids))},
    callbacks=[EarlyStoppingCallback(3)],
)
trainer.train()
trainer.save_model("best")
