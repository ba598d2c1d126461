"""Level 1 in eager PyTorch, with the kernels, signatures and weights of KernelBench's models.

A class's source is shown to whoever writes a candidate, so each stands alone.
"""

# mypy: warn-return-any=False

import torch
from torch import Tensor, nn


class Matmul(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.matmul(A, B)


class BatchedMatmul(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.bmm(A, B)


class TimesNumber(nn.Module):
    def forward(self, A: Tensor, s: float) -> Tensor:
        return A * s


class TensorMatmul(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.einsum("bhmk,kn->bhmn", A, B)


class DiagonalMatmul(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return A[:, None] * B


class UpperMatmul(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.matmul(A, B).triu()


class LowerMatmul(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.matmul(A, B).tril()


class TransposedA(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.matmul(A.T, B)


class TransposedB(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.matmul(A, B.T)


class TransposedBoth(nn.Module):
    def forward(self, A: Tensor, B: Tensor) -> Tensor:
        return torch.matmul(A.T, B.T)


class Relu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x)


class LeakyRelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.leaky_relu(x, 0.01)


class Sigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)


class Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(x)


class Softmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.softmax(x, dim=1)


class LogSoftmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.log_softmax(x, dim=1)


class Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)


class Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(x)


class Selu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.selu(x)


class HardSigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.hardsigmoid(x)


class Softplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.softplus(x)


class Softsign(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / (1 + x.abs())


class Elu(nn.Module):
    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.elu(x, self.alpha)


class HardTanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.hardtanh(x, -1.0, 1.0)


class BatchNorm(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(num_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(x)


class InstanceNorm(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.inorm = nn.InstanceNorm2d(num_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.inorm(x)


class GroupNorm(nn.Module):
    def __init__(self, num_features: int, num_groups: int) -> None:
        super().__init__()
        self.gn = nn.GroupNorm(num_groups, num_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.gn(x)


class RmsNorm(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return x / ((x**2).mean(dim=1, keepdim=True) + 1e-5).sqrt()


class FrobeniusNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / torch.linalg.vector_norm(x)


class L1Norm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().mean(dim=1, keepdim=True)


class L2Norm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / torch.linalg.vector_norm(x, dim=1, keepdim=True)


class LayerNorm(nn.Module):
    def __init__(self, normalized_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.ln = nn.LayerNorm(list(normalized_shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.ln(x)
