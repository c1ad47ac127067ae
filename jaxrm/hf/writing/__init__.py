"""Write a model that stock `transformers` or PEFT loads."""
