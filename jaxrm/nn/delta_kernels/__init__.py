"""These Mosaic GPU kernels compute the gated delta rule. `nn/delta_rule.py` is the reference."""
