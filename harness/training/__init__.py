"""The one training step, and the model, arithmetic and optimizer around it."""
