"""LoRA terms, as PEFT holds them and as our stacks do."""
