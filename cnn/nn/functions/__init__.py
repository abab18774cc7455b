"""What `cnn.functional` offers. Each function turns PyTorch's arguments into nodes."""
