# QLoRA on chats, for axolotl. docs/configs.md uses it.
base_model: Qwen/Qwen3-14B

datasets:
  - path: mlabonne/FineTome-100k
    type: chat_template
    field_messages: conversations
    message_property_mappings: {role: from, content: value}
output_dir: ./qwen3-chats

adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 64
lora_target_linear: true

sequence_len: 4096
sample_packing: true
micro_batch_size: 4  # as large as memory allows
gradient_accumulation_steps: 2
num_epochs: 2

optimizer: paged_adamw_8bit
learning_rate: 2e-4
lr_scheduler: cosine

bf16: auto
attn_implementation: flash_attention_2
gradient_checkpointing: true
