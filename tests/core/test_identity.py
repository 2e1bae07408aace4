import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import margrave as mg
from margrave.core.caching import constant_weights
from margrave.core.identity import model_difference, model_identity, unchanging_models
from margrave.layers.base import CONVOLUTIONS, DENSE_LAYERS
from margrave.models.foreign.loading import load_foreign


def network(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2))


class Applied(nn.Module):
    def __init__(self, function, setting=None):
        super().__init__()
        self.function, self.setting, self.calls = function, setting, 0

    def forward(self, inputs):
        return self.function(self, inputs)


def through_a_view(self, x):
    y = x.clone()
    y[:, self.setting].mul_(2)
    return y


def assigned(self, x):
    y = torch.zeros(len(x), 4)
    y[:, self.setting] = x[:, 0]
    return y


def untaken_branch(self, x):
    return x * self.setting if x.max() > 1000 else x


def refusing(self, x):
    if x.max() < 1000:
        raise ValueError("too small")
    return x * self.setting


def hooked(gain):
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, inputs, output: output * gain)
    return layer


def parametrised(gain):
    torch.manual_seed(0)
    layer = DENSE_LAYERS.build("aol", 4, 4)
    return register_parametrization(layer, "bias", Applied(lambda self, bias: gain * bias))


FUNCTIONS = {
    "scalar": lambda self, x: x * self.setting,
    "constant tensor": lambda self, x: x + torch.full((4,), float(self.setting)),
    "far clamp": lambda self, x: x.clamp(max=1000 + self.setting),
    "numpy": lambda self, x: torch.from_numpy(np.minimum(x.numpy(), 1000 + self.setting)),
    "noise": lambda self, x: x + self.setting * torch.randn(x.shape),
    "numpy noise": lambda self, x: x + self.setting * np.random.rand(),
    "view": through_a_view,
    "assignment": assigned,
    "untaken branch": untaken_branch,
    "refusal": refusing,
}
FAMILIES = {name: lambda n, f=f: Applied(f, n) for name, f in FUNCTIONS.items()} | {
    "activation": lambda n: [nn.ReLU, nn.Sigmoid][n - 1](),
    "slope": lambda n: nn.LeakyReLU(n / 10),
    "hook": hooked,
    "parametrised layer of ours": parametrised,
    "script": lambda n: torch.jit.script(nn.Hardtanh(-1000.0, 1000.0 + n)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_one_set_of_weights_in_another_graph_is_another_model(name):
    first, again, other = (model_identity(network(FAMILIES[name](n)), (3,)) for n in (1, 1, 2))
    assert first == again
    assert model_difference(first, other) == "graph"


def test_the_last_bit_of_a_weight_counts():
    model = network(nn.ReLU())
    before = model_identity(model, (3,))
    model[2].bias.data.view(torch.int32)[0] += 1
    assert model_difference(before, model_identity(model, (3,))) == "weights"


def test_what_changes_no_computation_changes_no_identity():
    def counting(self, x):
        self.calls += 1
        return torch.nn.functional.relu(x)

    plain, counted = network(nn.ReLU()), network(Applied(counting))
    expected = model_identity(plain, (3,))
    with torch.inference_mode():
        assert model_identity(counted, (3,)) == expected
    assert model_identity(counted.eval(), (3,)) == expected
    assert model_identity(nn.Sequential(copy.deepcopy(plain)), (3,)) == expected


def test_a_cache_that_the_first_pass_fills_changes_nothing():
    class Caching(nn.Linear):
        doubled = None

        def forward(self, inputs):
            if self.doubled is None:
                self.doubled = 2 * self.weight
            return inputs @ self.doubled.T

    model = Caching(3, 2)
    assert model_identity(model, (3,)) == model_identity(model, (3,))


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = network(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    model_identity(model, (3,))
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(("table", "shape"), [(DENSE_LAYERS, (4,)), (CONVOLUTIONS, (4, 5, 5))])
def test_our_layers_differ_by_family_and_not_by_name(table, shape):
    identities = set()
    for family in table.names():
        layer = table.build(family, 4, 4)
        identities.add(identity := model_identity(layer, shape))
        kind, name = type(layer), type(layer).__name__
        kind.__name__ = "Renamed"
        try:
            with constant_weights():
                layer(torch.rand(1, *shape))
                assert model_identity(layer, shape) == identity
        finally:
            kind.__name__ = name
        layer.register_forward_hook(lambda module, inputs, output: -output)
        assert model_difference(model_identity(layer, shape), identity) == "graph"
    assert len({each.partition("-")[2] for each in identities}) == len(table.names())


def test_onnx_files_differ_by_a_scalar_or_an_attribute(tmp_path):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper

    def identity(name, gain, alpha):
        nodes = [
            helper.make_node("Mul", ["x", "gain"], ["scaled"]),
            helper.make_node("LeakyRelu", ["scaled"], ["y"], alpha=alpha),
        ]
        ends = [[helper.make_tensor_value_info(each, 1, ["n", 3])] for each in "xy"]
        stored = [helper.make_tensor("gain", 1, [], [gain])]
        graph = helper.make_graph(nodes, name, *ends, stored)
        opset = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=9), tmp_path / name)
        return model_identity(load_foreign(tmp_path / name).model, (3,))

    first = identity("a.onnx", 2.0, 0.1)
    assert identity("b.onnx", 2.0, 0.1) == first
    assert identity("c.onnx", 3.0, 0.1) != first
    assert identity("d.onnx", 2.0, 0.2) != first


def test_another_process_finds_the_same_identity():
    program = (
        "import torch, margrave as mg; from margrave.core.identity import model_identity;"
        "torch.manual_seed(0); torch.set_num_threads(1);"
        "print(model_identity(mg.models.bronet((1, 8, 8), 3, width=4, dense_width=16), (1, 8, 8)))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    model = mg.models.bronet((1, 8, 8), 3, width=4, dense_width=16)
    assert printed.stdout.strip() == model_identity(model, (1, 8, 8)), printed.stderr


def test_a_command_computes_an_identity_once():
    model, passes = network(nn.ReLU()), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    with unchanging_models():
        assert model_identity(model, (3,)) == model_identity(model, [3])
    assert len(passes) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bro", "426c7810c56e7589d80665e2185430ad-9a56c81a9310febcea5d9e0ba850f2f1"),
        ("condlr", "26f1eb4f90e342e7bdd00e69a0f43c89-cc7dd927bccb03fcd380ddc15c01af23"),
    ],
)
def test_the_identity_of_a_stored_run_never_changes(name, expected):
    """If it did, every user's stored figures would lose their standing as current."""
    model = mg.load(Path(__file__).parents[1] / "promises" / "version-1" / name)
    assert model_identity(model, (1, 8, 8)) == expected
