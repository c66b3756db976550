import torch


def eager(kind):
    """torchao compiles its optimizers' step, which takes far longer than these tests."""

    class Eager(kind):
        def step(self, closure=None):
            with torch.compiler.set_stance("force_eager"):
                return super().step(closure)

    return Eager
