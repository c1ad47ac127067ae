"""This package converts LoRA weights between PEFT's layout and jaxrm's stacked layers."""
