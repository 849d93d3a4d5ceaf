"""The example that reproduces the paper: its five methods, and the whole command at its smallest."""

import csv
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from examples import methods, reproduce
from examples.network import SmallNetwork
from examples.train import EPSILON, batches


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return next(batches())


@pytest.fixture
def small():
    torch.manual_seed(0)
    return SmallNetwork()


def loss_of(method, network, batch, epsilon=EPSILON, **options):
    torch.manual_seed(1)  # the attack's start
    return method(network, *batch, epsilon, **options)


def test_the_attack_raises_the_loss_within_epsilon(network, batch):
    images, labels = batch
    points = methods.attacked(network, images, labels, EPSILON)
    assert (points - images).abs().max() == pytest.approx(EPSILON, abs=1e-6)
    assert torch.equal(points, points.clamp(0, 1))
    assert cross_entropy(network(points), labels) > 1.3 * cross_entropy(network(images), labels)


def test_trades_is_the_clean_loss_and_beta_times_a_divergence(network, batch):
    clean = loss_of(methods.plain, network, batch, 0).item()
    assert loss_of(methods.trades, network, batch, 0).item() == pytest.approx(clean, abs=1e-5)
    once, usual = (loss_of(methods.trades, deepcopy(network), batch, **own).item() - clean for own in ({"beta": 1}, {}))
    assert once > 0.01
    assert usual == pytest.approx(6 * once, rel=1e-3)


def test_label_smoothing_spreads_a_tenth_of_each_label(network, batch):
    images, labels = batch
    logs = network.train()(images).log_softmax(1)
    expected = 0.9 * cross_entropy(logs, labels) - 0.1 * logs.mean()
    assert loss_of(methods.label_smoothing, network, batch, 0).item() == pytest.approx(expected.item(), rel=1e-5)


def test_awp_raises_the_loss_by_gamma_and_leaves_the_weights_as_they_were(small, batch):
    twin = deepcopy(small)
    perturbed, plain = loss_of(methods.awp, small, batch, gamma=1e-3), loss_of(methods.plain, twin, batch)
    assert all(map(torch.equal, small.parameters(), twin.parameters()))
    assert small[0][1].num_batches_tracked == 1
    plain.backward()
    slope = sum(weight.norm() * weight.grad.norm() for weight in twin.parameters() if weight.ndim > 1)
    assert (perturbed - plain).item() == pytest.approx(1e-3 * slope.item(), rel=0.05)
    perturbed.backward()
    gradients = (parameters_to_vector(weight.grad for weight in each.parameters()) for each in (small, twin))
    assert 0.9 < torch.cosine_similarity(*gradients, dim=0) < 1


def test_the_average_is_of_the_steps_and_has_its_own_statistics(small, batch):
    optimiser, steps = torch.optim.SGD(small.parameters(), lr=0.1), []
    average = methods.WeightAverage(small, optimiser, decay=0.5)
    for _ in range(3):
        loss_of(methods.plain, small, batch, 0).backward()
        optimiser.step()
        steps.append(parameters_to_vector(small.parameters()))
    state, random_state = deepcopy(small.state_dict()), torch.get_rng_state()
    averaged = average.network([batch], 0)
    expected = (steps[0] + 2 * steps[1] + 4 * steps[2]) / 7
    torch.testing.assert_close(parameters_to_vector(averaged.parameters()), expected)
    convolution, norm = averaged[0]
    features = convolution(batch[0])
    torch.testing.assert_close(
        (norm.running_mean, norm.running_var), (features.mean((0, 2, 3)), features.var((0, 2, 3)))
    )
    torch.testing.assert_close(small.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_command_trains_studies_and_reports_and_does_not_train_again(tmp_path, capsys, monkeypatch):
    # A new process would take as long to import torch as all the rest takes.
    monkeypatch.setattr(reproduce, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    reproduce.main(["--epochs=1", "--seeds=1", "--examples=8", f"--folder={tmp_path}"])
    names = {"plain", "trades", "averaging", "awp", "label-smoothing"}
    rows = [*csv.DictReader((tmp_path / "checkpoints.csv").read_text().splitlines())]
    assert {row["method"] for row in rows} == names
    assert len({float(row["robust_loss_gap"]) for row in rows}) == len(names)
    assert all(name in (tmp_path / "methods.tex").read_text() for name in names)
    for file, start in (("models.png", b"\x89PNG"), ("models.pdf", b"%PDF"), ("epochs.png", b"\x89PNG")):
        assert (tmp_path / file).read_bytes().startswith(start)
    assert {*names, "last_average_flatness", "pearson"} <= {*capsys.readouterr().out.split()}
    assert len(reproduce.trained(tmp_path / "1-epochs", 1, ("plain", 0))) == 2
    assert capsys.readouterr().out == ""
