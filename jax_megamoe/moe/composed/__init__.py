"""The layer over three grouped products: sort the slots, multiply, activate, multiply, and sum.

It is every backward pass, and the forward pass wherever no fused kernel takes the call. It only
gathers, and masks with `where`, so NaN in what is skipped reaches nothing.
"""
