"""The BRO convolution as the paper states it: an FFT and one explicit matrix per frequency."""

import torch
from torch.nn import functional as F


def direct_bro(images, kernel, outputs=None, boundary="crop", ridge=0.0):
    width, rank, size, _ = kernel.shape
    padding = 0 if boundary == "circular" else size // 2
    padded = F.pad(images, [padding] * 4)
    grid = padded.shape[2:]
    v = torch.fft.rfft2(kernel, grid).permute(2, 3, 0, 1)
    shift = ridge * kernel.detach().square().sum() / rank
    gram = v.mH @ v + shift * torch.eye(rank, device=kernel.device)
    matrices = torch.eye(width, device=kernel.device) - 2 * v @ torch.linalg.solve(gram, v.mH)
    spectra = torch.fft.rfft2(padded).permute(2, 3, 1, 0)
    mixed = matrices[..., :outputs, : images.shape[1]] @ spectra
    result = torch.fft.irfft2(mixed.permute(3, 2, 0, 1), grid)
    return F.pad(result, [-padding] * 4) if boundary == "crop" else result
