"""`"optimizer_layout": "whole"`: DeepSpeed keeps the weights and runs its step, and `optim` does the arithmetic."""
