"""What the layers that stand in for `nn.LSTM` and `nn.GRU` share."""
