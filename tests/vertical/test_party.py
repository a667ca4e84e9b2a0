import copy

import pytest
import torch
import torch.nn.functional as F
from split_parts import Wired, block, named, party_file
from torch import nn
from torch.testing import assert_close

from hansa import InputError
from hansa.vertical import FTRL, Party

TOP = party_file("h y", "loss", {"loss": None}, {"loss": (None, "h y")}, evaluates=("h", "score"))
BOTTOM = party_file("x", "h", {"h": "loss"})


def weight(value):
    return nn.Parameter(torch.tensor(value))


def rows(count):
    return {"x": torch.randn(count, 3), "y": torch.randn(count, 1)}


def step(bottom, top, batch):
    sent = bottom.forward_one_step(batch)
    top.forward_one_step(batch, sent)
    bottom.backward_one_step(batch, sens=top.backward_one_step(batch, sent))


def test_the_known_answer_with_loss_scaling():
    hyper = {"learning_rate": 0.01, "loss_scale": 1024}
    follower = Party(party_file("x", "h", {"h": "loss"}, hyper=hyper), Wired(lambda n, x: n.w * x, w=weight(2.0)))
    file = party_file("h y", "loss", {"loss": 1024}, {"loss": (1024, "h")}, hyper=hyper)
    leader = Party(file, Wired(lambda n, h, y: (n.v * h - y) ** 2, v=weight(0.5)))
    x, y = {"x": torch.tensor(3.0)}, {"y": torch.tensor(1.0)}
    h = follower.forward_one_step(x)
    assert leader.forward_one_step(y, h) == {"loss": 4}
    sens = leader.backward_one_step(y, h)
    assert sens == {"loss": {"h": 2048}}
    assert follower.backward_one_step(x, sens=sens) == {}
    assert_close([leader.network.v.item(), follower.network.w.item()], [0.26, 1.94], atol=1e-6, rtol=0)
    assert leader.global_step == follower.global_step == 1


def test_the_known_answer_of_ftrl():
    w, found = weight(1.0), []
    optimizer = FTRL([w], 0.05, initial_accum=1, l1=1e-8, l2=1e-8)
    for gradient in (0.5, -0.2):
        w.grad = torch.tensor(gradient)
        optimizer.step()
        found.append(w.item())
    assert_close(found, [0.0832121, 0.0920166], atol=1e-6, rtol=0)


class OwnSGD:
    """Finds its own gradients, as MindSpore Federated's custom optimizers do."""

    def __init__(self, network):
        self.network, self.inner = network, torch.optim.SGD(network.parameters(), 0.1, momentum=0.5)

    def __call__(self, x, sens):
        self.inner.zero_grad()
        self.network(x).backward(sens["loss"]["h"])
        self.inner.step()


@pytest.mark.parametrize("own", [lambda _: None, OwnSGD, lambda net: [OwnSGD(net).inner]])
def test_two_parties_equal_the_joined_network_with_dropout_batch_norm_and_a_short_batch(own):
    torch.manual_seed(0)
    split = nn.Sequential(block(3, 4), nn.Sequential(nn.ReLU(inplace=True), block(4, 1)))
    joined, batches = copy.deepcopy(split), [rows(8), rows(8), rows(5)]
    bottom, top = Party(BOTTOM, split[0], optimizers=own(split[0])), Party(TOP, split[1], F.mse_loss)
    torch.manual_seed(1)
    for batch in batches:
        step(bottom, top, batch)
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(joined.parameters(), 0.1, momentum=0.5)
    for batch in batches:
        optimizer.zero_grad()
        F.mse_loss(joined(batch["x"]), batch["y"]).backward()
        optimizer.step()
    assert_close(split.state_dict(), joined.state_dict(), atol=1e-5, rtol=0)


def test_terms_add_by_parameter_from_one_set_of_weights():
    file = party_file("x", "p q", {"p": 2, "q": None}, hyper={"learning_rate": 1})
    file["opts"][0] |= {"params": named("a ab")}  # `ab` is matched twice
    file["opts"][0]["grads"][1]["params"] = named("ab")
    file["opts"].append(
        {"type": "SGD", "params": named("c"), "hyper_parameters": {}, "grads": file["opts"][0]["grads"][:1]}
    )
    net = Wired(lambda n, x: (n.a * n.ab * n.c * x, n.a + n.ab), a=weight(2.0), ab=weight(3.0), c=weight(5.0))
    Party(file, net).backward_one_step({"x": torch.tensor(1.0)})
    assert_close([net.a.item(), net.ab.item(), net.c.item()], [2 - 30.0, 3 - 21.0, 5 - 1.2], atol=1e-6, rtol=0)


def test_scalers_of_one_output_merge_and_leave_out_integers():
    file = party_file("a b i unused", "out", scalers={"out": (None, "a i")})
    file["grad_scalers"].append({"inputs": named("a b unused"), "output": {"name": "out"}})
    batch = {"a": torch.tensor(2.0), "b": torch.tensor(3.0), "i": torch.tensor(5), "unused": torch.tensor(1.0)}
    party = Party(file, Wired(lambda _, a, b, i, unused: a * b * i))
    assert party.backward_one_step(batch) == {"out": {"a": 15, "b": 10, "unused": 0}}
    assert not batch["a"].requires_grad


def test_a_backward_step_on_other_inputs_runs_its_own_pass():
    party = Party(party_file("x", "out", scalers={"out": (None, "x")}), Wired(lambda _, x: x * x))
    batch = {"x": torch.tensor(1.0)}
    party.forward_one_step(batch)
    batch["x"] += 2
    assert party.backward_one_step({"x": torch.tensor(7.0)}, batch) == {"out": {"x": 6}}


def test_mistakes_in_a_step_are_named():
    party = Party(BOTTOM, nn.Linear(3, 4))
    with pytest.raises(InputError, match="the input `x`"):
        party.forward_one_step({"z": torch.ones(2, 3)})
    with pytest.raises(InputError, match=r"sens\['loss'\]\['h'\]` is missing"):
        party.backward_one_step(rows(2))
    with pytest.raises(InputError, match=r"shape \[1, 4\], not \[2, 4\]"):
        party.backward_one_step(rows(2), sens={"loss": {"h": torch.ones(1, 4)}})
    with pytest.raises(InputError, match="returned 2 outputs"):
        Party(BOTTOM, Wired(lambda _, x: (x, x))).forward_one_step(rows(2))


def test_evaluation_is_in_eval_mode_and_label_and_metric_are_optional():
    class Seen(list):
        def update(self, *values):
            self.append(values)

    net, batch = block(3, 1), {"h": torch.randn(4, 3), "y": torch.randn(4, 1)}
    party = Party(TOP, net, F.mse_loss, metrics=Seen())
    net[1].eval()
    score = party.eval_one_step(batch)["score"]
    party.eval_one_step({"h": batch["h"]})
    assert net.training and not net[1].training and not score.requires_grad
    assert_close(party.metrics, [(net.eval()(batch["h"]), batch["y"])])


@pytest.mark.parametrize("opt", ["Adam", "FTRL", "RMSprop"])
def test_resuming_from_the_highest_step_is_exact(tmp_path, opt):
    def make():
        return Party(party_file("x", "h", {"h": None}, opt=opt, hyper={}), block(3, 2))

    def train(party, batches):
        for batch in batches:
            torch.manual_seed(party.global_step)
            party.backward_one_step(batch)

    batches, first, second = [rows(4) for _ in range(12)], make(), make()
    train(first, batches[:9])
    first.save_ckpt(tmp_path / "new")
    train(first, batches[9:10])
    assert first.save_ckpt() == tmp_path / "new/net_step_10.ckpt"
    (tmp_path / "new/net2_step_99.ckpt").touch()
    second.load_ckpt("train", tmp_path / "new")
    for party in (first, second):
        train(party, batches[10:])
    assert second.global_step == 12
    assert_close(second.network.state_dict(), first.network.state_dict(), atol=0, rtol=0)


def test_checkpoints_load_into_the_evaluation_network_and_never_replace_anothers(tmp_path):
    trained, fresh = Party(BOTTOM, nn.Linear(3, 4)), nn.Linear(3, 4)
    path = trained.save_ckpt(tmp_path)
    Party(BOTTOM, fresh, eval_network=nn.Sequential(fresh, nn.Sigmoid())).load_ckpt(path=path)
    assert_close(fresh.state_dict(), trained.network.state_dict())
    with pytest.raises(InputError, match="another network's"):
        Party(TOP, nn.Linear(4, 1), F.mse_loss).save_ckpt(tmp_path)
    with pytest.raises(InputError, match="does not fit"):
        Party(BOTTOM, fresh, eval_network=block(3, 4)).load_ckpt(path=path)
    for arguments in (("test", tmp_path), ("train", tmp_path / "none")):
        with pytest.raises(AttributeError):
            trained.load_ckpt(*arguments)


def test_a_fused_optimizer_takes_the_plain_ones_step():
    def stepped(fused):
        torch.manual_seed(0)
        network = Wired(lambda n, x: torch.einsum("bi,oi->bo", x, n.w).sin().sum(), w=nn.Parameter(torch.randn(4, 3)))
        optimizer = torch.optim.Adam(network.parameters(), 0.1, fused=fused)
        Party(party_file("x", "loss", {"loss": None}), network, optimizers=optimizer).backward_one_step(
            {"x": torch.randn(5, 3)}
        )
        return network.w

    assert_close(stepped(True), stepped(False))


def test_one_optimizer_for_several_items_gives_each_parameter_its_own_items_terms():
    a, b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    file = party_file("x", "loss", {"loss": 1})
    tenfold = party_file("x", "loss", {"loss": 10})["opts"][0]
    file["opts"] = [file["opts"][0] | {"params": [{"name": "a"}]}, tenfold | {"params": [{"name": "b"}]}]
    party = Party(file, Wired(lambda n, x: n.a + n.b, a=a, b=b), optimizers=torch.optim.SGD([a, b], 1))
    party.backward_one_step({"x": torch.ones(1)})
    assert (a.item(), b.item()) == (-1, -10)


def test_a_first_layer_that_works_in_place_runs_once_and_leaves_the_batch_alone():
    network, batch, calls = nn.Sequential(nn.Dropout(inplace=True), nn.Linear(9, 1)), {"x": torch.ones(2, 9)}, []
    network.register_forward_hook(lambda *_: calls.append(1))
    party = Party(party_file("x", "h", {"h": None}), network)
    party.forward_one_step(batch)
    party.backward_one_step(batch)
    assert len(calls) == 1 and batch["x"].all()
