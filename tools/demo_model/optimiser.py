"""Training against the clock. The networks are so small that launching kernels costs more than running them, so a
whole step is one CUDA graph and the optimiser works on one flat tensor.

Matrices take Muon steps (momentum, orthogonalised by Newton-Schulz iteration) and everything else Adam steps.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MUON_RATE, ADAM_RATE, WEIGHT_DECAY, AVERAGE_STEPS = 0.01, 0.003, 0.03, 100


def orthogonalised(matrices: Tensor) -> Tensor:
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Trainer:
    """Owns float32 master weights; the parameters themselves become bfloat16 views of one tensor.

    `loss` draws its own batch and returns a vector of terms, whose sum is minimised.
    """

    def __init__(self, name: str, parameters: Iterable[nn.Parameter], loss: Callable[[], Tensor]) -> None:
        self.name, self.parameters, self.loss = name, list(parameters), loss
        # Each parameter starts on a 16-byte boundary, which the fast kernels need. The last slot stays zero.
        self.sizes = [-(-parameter.numel() // 8) * 8 for parameter in self.parameters]
        self.master = self._flatten([parameter.detach().float() for parameter in self.parameters])
        self.working, self.average = self.master.bfloat16(), self.master.clone()
        self.momentum, self.variance = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.rate = torch.zeros(())
        self._point_parameters_at(self.working)
        self._find_matrices()
        self.step = self._captured()

    def _flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        pieces = [tensor.flatten() for tensor in tensors]
        padded = [p if len(p) == n else F.pad(p, (0, n - len(p))) for p, n in zip(pieces, self.sizes, strict=True)]
        return torch.cat([*padded, pieces[0].new_zeros(8)])

    def _views(self, flat: Tensor) -> list[Tensor]:
        pieces = flat[:-8].split(self.sizes)
        return [piece[: p.numel()].view(p.shape) for piece, p in zip(pieces, self.parameters, strict=True)]

    def _point_parameters_at(self, flat: Tensor) -> None:
        for parameter, view in zip(self.parameters, self._views(flat), strict=True):
            parameter.data = view

    def _find_matrices(self) -> None:
        """Batch the matrices by size, as indices into the flat tensor. Padding points at the slot that stays zero."""
        batches = defaultdict(list)
        self.muon_scale = torch.zeros_like(self.master)
        for places in self._views(torch.arange(len(self.master))):
            places = places.reshape(len(places), -1)
            rows, columns = places.shape
            if min(rows, columns) < 8:
                continue
            self.muon_scale[places] = max(1, rows / columns) ** 0.5
            places = places.T if rows > columns else places
            height, width = -(-len(places) // 96) * 96, 1 << max(7, (places.shape[1] - 1).bit_length())
            padding = (0, width - places.shape[1], 0, height - len(places))
            batches[height, width].append(F.pad(places, padding, value=len(self.master) - 1))
        self.matrices = [torch.stack(batch) for batch in batches.values()]

    def _step(self) -> Tensor:
        terms = self.loss()
        gradients = torch.autograd.grad(terms.sum(), self.parameters, materialize_grads=True)
        gradient = self._flatten(gradients).float().nan_to_num(0, 0, 0)
        gradient /= gradient.norm() + 1e-12
        self.momentum.lerp_(gradient, 0.07)
        self.variance.lerp_(gradient.square(), 0.01)
        ahead = torch.lerp(gradient, self.momentum, 0.93)
        muon = torch.zeros_like(ahead)
        for places in self.matrices:
            muon.scatter_(0, places.flatten(), orthogonalised(ahead[places]).flatten())
        muon = MUON_RATE * (self.muon_scale * muon + WEIGHT_DECAY * self.master)
        adam = ADAM_RATE * self.momentum / (self.variance.sqrt() + 1e-9)
        self.master -= self.rate * torch.where(self.muon_scale > 0, muon, adam)
        self.average.lerp_(self.master, 1 / AVERAGE_STEPS)
        self.working.copy_(self.master)
        return terms.detach()

    def _captured(self) -> Callable[[], Tensor]:
        if not self.master.is_cuda:
            return self._step
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(2):  # the rate is still zero
                self._step()
        torch.cuda.synchronize()
        try:
            with torch.cuda.graph(graph, stream=stream):
                terms = self._step()
        except RuntimeError as error:
            print(f"{self.name}: training without a CUDA graph: {error}")
            return self._step

        def replay() -> Tensor:
            graph.replay()
            return terms

        return replay

    def train_until(self, deadline: float) -> None:
        """Warm up, hold, then decay to nothing at `deadline`. Leaves the averaged weights, in float32."""
        start, steps, reports = time.monotonic(), 0, 0
        self.momentum.zero_()
        while (done := (time.monotonic() - start) / max(deadline - start, 1e-9)) < 1:
            self.rate.fill_(min((steps + 1) / 60, 1, (1 - done) / 0.7))
            terms = self.step()
            steps += 1
            if steps % 4 == 0:
                values = terms.tolist()  # waits, so that the clock follows the device
                if done * 12 >= reports:
                    reports += 1
                    print(f"{self.name} {done:4.0%} step {steps}:", *(f"{value:.4f}" for value in values), flush=True)
        self._point_parameters_at(self.average if steps > 10 * AVERAGE_STEPS else self.master)
