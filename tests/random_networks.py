"""Small random networks made of every operator that has a rule, and oracles to judge bounds by."""

import math
import random
import warnings

import torch
from torch import nn
from torch.nn import functional as F

from margrave.core.capturing import is_captured
from margrave.graph import fourier

WEIGHTS = ("normal", "positive", "tiny", "huge", "mixed")


class Function(nn.Module):
    """Calls ``function(x, *parts)``. Tensors among the parts become parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.count = function, len(parts)
        for place, part in enumerate(parts):
            setattr(self, f"part{place}", nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"part{place}") for place in range(self.count)))


def max_min(x):
    first, second = x.chunk(2, 1)
    return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], 1)


def activation(r, channels=1):
    # Autograd rounds CELU's alpha to float32, so it gets one that float32 holds.
    return r.choice(
        [
            *(nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU(), nn.ReLU6(), nn.Tanh(), nn.Sigmoid()),
            *(nn.LeakyReLU(r.uniform(-2, 2)), nn.PReLU(channels), nn.RReLU(), Function(torch.abs)),
            *(
                nn.ELU(r.uniform(-2, 3)),
                nn.CELU(round(r.uniform(0.2, 3) * 8) / 8),
                nn.SELU(),
                nn.SiLU(),
            ),
            *(nn.GELU(), nn.GELU("tanh"), nn.Mish(), nn.Softplus(r.uniform(0.5, 3), 50)),
            *(nn.Softsign(), nn.LogSigmoid(), nn.Softshrink(0.3), nn.Tanhshrink(), nn.Hardswish()),
            *(nn.Hardsigmoid(), nn.Hardtanh(-0.3, 0.7), Function(lambda x: x.clamp(max=0.2))),
            Function(lambda x: x * torch.sigmoid(1.702 * x)),
            Function(lambda x: x * (torch.erf(x / 1.4142135) + 1) * 0.5),
            Function(lambda x: x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))),
            Function(lambda x: x * (0.2 * x + 0.5).clamp(0, 1)),
            Function(lambda x: x * F.softplus(x).tanh()),
        ]
    )


def _write_through_view(x):
    x = x.clone()
    x[:, :1] *= 3
    return x


def _fourier(x, matrices, reflects, padding):
    if is_captured():
        frozen = fourier.frozen_reflect if reflects else fourier.frozen_multiply
        return frozen(x, matrices, padding)
    operator = fourier.reflect if reflects else fourier.multiply
    return operator(x, matrices, fourier.centred(x, padding))


def _skew_series(x, kernel):
    skew = kernel - kernel.transpose(0, 1).flip(2, 3)
    term = total = x
    for power in range(1, 4):
        term = F.conv2d(term, skew, padding=1) / power
        total = total + term
    return total


def _spatial(r, shape):
    channels, axes = shape[0], len(shape) - 1

    def layer(name):
        return getattr(nn, f"{name}{axes}d")

    def sides(low, high):
        return tuple(r.randint(low, high) for _ in range(axes))

    groups = r.choice([g for g in (1, 1, 2, 3) if channels % g == 0])
    sizes = (channels, groups * r.randint(1, 2), sides(1, 4))
    geometry = {"dilation": sides(1, 2), "groups": groups}
    mode = r.choice(["zeros", "circular", "reflect", "replicate"])
    window, ceil = (sides(1, 3), sides(1, 3), sides(0, 1)), r.random() < 0.5
    smooth = (
        r.choice(["bilinear", "bicubic"]) if axes == 2 else "linear" if axes == 1 else "trilinear"
    )
    makers = [
        *[lambda: layer("Conv")(*sizes, sides(1, 3), sides(0, 3), padding_mode=mode, **geometry)]
        * 5,
        lambda: layer("Conv")(*sizes, padding="same", padding_mode=mode, **geometry),
        lambda: layer("ConvTranspose")(*sizes, sides(1, 2), sides(0, 2), sides(0, 1), **geometry),
        lambda: layer("ConvTranspose")(*sizes, sides(1, 3), **geometry),
        lambda: layer("BatchNorm")(channels),
        lambda: layer("AvgPool")(*window, ceil, r.random() < 0.5),
        lambda: layer("MaxPool")(*window, dilation=sides(1, 2), ceil_mode=ceil),
        lambda: layer("LPPool")(r.choice([1, 2, 2, 4]), r.randint(1, 3), r.randint(1, 2), ceil),
        lambda: layer("AdaptiveAvgPool")(sides(1, 5)),
        lambda: layer("AdaptiveMaxPool")(sides(1, 4)),
        lambda: nn.Upsample(sides(1, 7), mode=smooth, align_corners=ceil),
        lambda: nn.Upsample(sides(1, 7), mode=r.choice(["nearest", "nearest-exact"])),
        lambda: layer("ConstantPad")((1, -1), 0.5),
        lambda: nn.Sequential(layer("ConstantPad")((0, 1), -math.inf), layer("MaxPool")(2, 1)),
        lambda: Function(lambda x: x.mean(-1) + x.sum(-1)),
        lambda: Function(lambda x: x + x.amax(-1, keepdim=True)),
        lambda: Function(lambda x: x.transpose(1, -1)),
        lambda: Function(lambda x, w: w @ x, torch.ones(3, shape[-2])),
    ]
    if axes == 2:
        padding, kernel = r.randint(0, 1), torch.ones(channels, channels, 3, 3)
        count = fourier.frequency_count((shape[1] + 2 * padding, shape[2] + 2 * padding))
        makers += [
            lambda: r.choice([nn.PixelShuffle(2), nn.PixelUnshuffle(2)]),
            lambda: Function(_fourier, torch.ones(count, channels, 2, 2), ceil, padding),
            lambda: Function(_skew_series, kernel),
            lambda: Function(
                lambda x, a: (
                    x - 2 * F.conv_transpose2d(F.conv2d(x, a, None, 1, 1).relu(), a, None, 1, 1)
                ),
                kernel,
            ),
            lambda: Function(
                lambda x, w: torch.einsum("bchw,hcd->bdhw", x, w), torch.ones(shape[1], channels, 2)
            ),
        ]
    return r.choice(makers)()


def _branch(r, shape):
    """A linear map, an activation and another linear map, which keep the shape."""
    if len(shape) == 1:
        width = r.randint(1, 5)
        first, second = nn.Linear(shape[0], width), nn.Linear(width, shape[0])
    else:
        conv = getattr(nn, f"Conv{len(shape) - 1}d")
        first, second = conv(shape[0], 2, 3, padding=1), conv(2, shape[0], 1)
    return nn.Sequential(first, activation(r), second)


def _any_shape(r, shape):
    alpha, index = r.uniform(-2, 2), [r.randrange(shape[0]) for _ in range(3)]
    square = nn.Linear(shape[-1], shape[-1])
    makers = [
        *[lambda: nn.Linear(shape[-1], r.randint(1, 6))] * (8 if len(shape) == 1 else 1),
        *[lambda: Function(lambda x, f: torch.add(x, f(x), alpha=alpha), _branch(r, shape))] * 2,
        lambda: Function(lambda x, f, g: f(x) - g(x), _branch(r, shape), _branch(r, shape)),
        lambda: Function(lambda x, f: torch.cat([x, f(x), x], 1), _branch(r, shape)),
        lambda: Function(lambda x, f: torch.maximum(x, f(x)), _branch(r, shape)),
        lambda: Function(
            lambda x, f: torch.cat([f(x[:, :1] * 2), x[:, 1:].tanh()], 1), activation(r)
        ),
        lambda: Function(lambda x: x[:, :1].relu() + x[:, -1:].abs()),
        lambda: Function(lambda x, f: f(f(x).relu()), square),
        lambda: Function(lambda x, a: x - 2 * F.linear(x, a).relu() @ a, torch.ones(3, shape[-1])),
        lambda: nn.utils.parametrizations.weight_norm(square),
        lambda: Function(lambda x, a, b: (1 - x * a) / (1 + b.abs()), *torch.ones(2, *shape)),
        lambda: Function(lambda x: x[:, index].flip(1)),
        lambda: Function(_write_through_view),
        lambda: Function(max_min),
        lambda: Function(
            lambda x, w: torch.einsum("...i,ji->...j", x, w), torch.ones(2, shape[-1])
        ),
        lambda: Function(lambda x: x.tanh().softmax(1).log()),
        lambda: Function(lambda x: x.sort(1, descending=alpha > 0).values),
        lambda: r.choice([nn.Softmax(1), nn.LogSoftmax(-1), nn.Dropout(), nn.Flatten()]),
    ]
    return r.choice(makers)()


def _shared_write(r):
    """Write in place through a view, a copy or dropout, then read both sides or only one."""
    alias = r.choice(
        [
            *(nn.Dropout(), nn.Dropout(), nn.Dropout(inplace=True), nn.AlphaDropout()),
            *(nn.Identity(), Function(torch.clone), Function(lambda x: x.data)),
            *(Function(torch.detach), Function(lambda x: x[:, :1]), Function(lambda x: x[..., -1])),
            Function(lambda x: x.transpose(1, -1)),
            Function(lambda x: x.unsqueeze(1)[..., ::2]),
            Function(lambda x: x.chunk(2, -1)[0]),
            Function(lambda x: x[:, [0]]),
            Function(lambda x: x.flatten(1)),
            Function(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)),
            Function(lambda x: x.double()),
        ]
    )
    # Most of these change nothing on small values, where a comparison of outputs would look.
    write = r.choice(
        [
            *(nn.ReLU6(inplace=True), nn.Hardtanh(-20, 20, inplace=True), nn.ReLU(inplace=True)),
            *(Function(lambda x: x.mul_(-2)), Function(lambda x: x.copy_(x.clamp(min=-20)))),
            Function(lambda x: x.add_((x - 20).relu())),
        ]
    )
    keeps = r.choice(["source", "both", "written"])

    def forward(x, alias, write):
        written = write(alias(x))
        if keeps == "written":
            return written if written.ndim > 1 else written[:, None]
        total = written.reshape(len(x), -1).sum(1).view(-1, *[1] * (x.ndim - 1))
        return x if keeps == "source" else x + total

    return Function(forward, alias, write)


def random_network(seed, shape=None, classes=None, writes=False):
    """Return a float64 network in evaluation mode, and its input shape.

    With ``writes`` it has in-place writes to shared memory, and a few such networks are refused.
    """
    r = random.Random(seed)
    shape = shape or r.choice(
        [(r.randint(1, 6),), (r.randint(1, 4), r.randint(1, 9))]
        + [(r.randint(1, 4), r.randint(1, 6), r.randint(1, 6))] * 3
        + [(r.randint(1, 2), r.randint(1, 4), r.randint(2, 4), r.randint(2, 4))]
    )
    layers, x, depth = [], torch.zeros(2, *shape, dtype=torch.float64), r.randint(1, 4)
    while depth:
        sides = tuple(x.shape[1:])
        maker = _spatial if 1 < len(sides) < 5 and r.random() < 0.65 else _any_shape
        shares = writes and r.random() < 0.5
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                layer = (_shared_write(r) if shares else maker(r, sides)).double().eval()
                y = layer(x.clone())
        except (RuntimeError, ValueError, IndexError):  # The geometry does not fit this input.
            continue
        if y.ndim < 2 or not 0 < y[0].numel() <= 160 or not y.isfinite().all():
            continue
        bent = r.random() < 0.55
        layers += [layer, activation(r, y.shape[1])] if bent else [layer]
        x, depth = y.detach(), depth - 1
    if classes or r.random() < 0.4:
        layers += [nn.Flatten(), nn.Linear(x[0].numel(), classes or 3)]
    # In-place activations may not overwrite what the layer before keeps for its gradient.
    for place, layer in enumerate(layers):
        if getattr(layer, "inplace", False) and not writes:
            layers[place] = nn.Sequential(Function(torch.clone), layer)
    return nn.Sequential(*layers).double().eval(), shape


@torch.no_grad()
def draw_weights(model, kind, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        values = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
        spread = 10 ** (2 * torch.randn(tensor.shape, generator=generator, dtype=torch.float64))
        values = values * {"tiny": 1e-12, "huge": 1e6, "mixed": spread}.get(kind, 0.6)
        tensor.copy_(values.abs() if kind == "positive" or "running_var" in name else values)


def jacobian(model, point):
    """Return the explicit Jacobian at one input, by one backward pass over copies of it."""
    count = model(point[None].clone()).numel()
    copies = point.expand(count, *point.shape).clone().requires_grad_()
    picked = model(copies.clone()).reshape(count, count).diagonal().sum()
    return torch.autograd.grad(picked, copies)[0].reshape(count, -1)


def jacobian_norm(model, shape):
    point = torch.randn(shape, dtype=torch.float64)
    return float(torch.linalg.matrix_norm(jacobian(model.double().eval(), point), 2))
