"""What the model families share: the decoder, batches, checkpoints and data."""
