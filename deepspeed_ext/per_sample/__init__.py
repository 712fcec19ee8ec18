"""Per-sample gradient norms and dot products, from one batched backward pass.

Note [Per-sample gradients]
Forward runs under a torch function mode (`capture`), which does two things. It follows where the samples lie in every
tensor (`rows`, `tracking`). And it puts a tap (`taps`) on each operation that reads a selected weight, or a tensor made
from weights with no sample in it, such as position embeddings.

In backward a tap turns its output's gradient into each sample's share of its operands' gradients (`layers`), in
factored form where it can (`shares`). When all uses of a weight have reported (`backward`), the shares are reduced to
one number per sample (`products`) and dropped.

The operations themselves run as ever, so training is the same to the bit. What cannot be accounted for is noted against
the weights that it touches, and raised when they are read (`results`), so that no rank leaves a backward pass early.
"""
