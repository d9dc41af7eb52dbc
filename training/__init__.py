"""PyTorch models, losses and data readers, and the loop that trains them."""
