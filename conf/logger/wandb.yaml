# Also sends each finished run to Weights & Biases.
name: wandb
