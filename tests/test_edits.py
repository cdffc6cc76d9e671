"""An edit to a script is followed or refused, and never ignored."""

from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import assert_resumes_exactly, checkpoint, column, edited, rows, train, weights

import be_td3
import td3


def before(anchor, code):
    """An edit that puts lines of code above `anchor`, with its indentation."""
    indent = anchor[: len(anchor) - len(anchor.lstrip())]
    return anchor, "".join(f"{indent}{line}\n" for line in code.splitlines()) + anchor


def in_init(code):
    return before("        self.online_weights = ", code)


def in_update(code):
    return before("        self.critic_optimizer.zero_grad()", code)


def in_train(code):
    return before("    random_steps = max(", code)


def in_loop(code):
    return before("                run.end_step()", code)


def at_top(code):
    return before("class Batch(", code)


def scale_loss(factor):
    return in_update(f"loss = loss * {factor}")


SCHEDULER = "self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.critic_optimizer, lambda n: 1 - n / 120)"
TENSOR_RATE = ("lr=hp.learning_rate,", "lr=torch.tensor(hp.learning_rate, device=device),")
SIGMA = [
    in_init("self.sigma = nn.Buffer(torch.tensor(0.1, device=device))"),
    in_loop("agent.sigma.fill_(1 / run.step)"),
]
UNFOLLOWABLE = {
    "annealed noise": ("exploration_noise", [in_loop("args.exploration_noise *= 0.99")]),
    "LambdaLR": ("lr", [in_init(SCHEDULER), in_loop("agent.scheduler.step()")]),
    "counter": ("updates", [in_init("self.updates = 0"), in_update("self.updates += 1")]),
    "logged attribute": ("mean_q", [in_update("self.mean_q = q1.mean().detach()")]),
    "list": ("agent.seen", [in_init("self.seen = []"), in_update("self.seen.append(q1.detach())")]),
    "global counter": ("COUNT", [at_top("COUNT = 0"), in_update("global COUNT\nCOUNT += 1")]),
    "closure": (
        "count.0",
        [in_train("count = [0]"), before("        batch = buffer.sample(", "count[0] += 1")],
    ),
    "scheduler inside": ("agent.", [TENSOR_RATE, in_init(SCHEDULER), in_update("self.scheduler.step()")]),
    "rare branch": ("generator", [scale_loss("(2 if random.random() < 1e-9 else 1)")]),
    "brief change": ("tau", [in_loop("args.tau = 1.0 if run.step == 71 else args.tau and 0.005")]),
    "late global": (
        "Python value",
        [at_top("K = [1]"), scale_loss("K[0]"), in_loop("K[0] = 1 + (run.step > 115)")],
    ),
    "new tensor": (
        "",
        [
            at_top("K = []"),
            scale_loss("K[-1]"),
            before("                run.begin_step()", "K.append(torch.tensor(run.step))"),
        ],
    ),
    "buffer read as a number": (
        "",
        [
            *SIGMA,
            (
                "(action + torch.randn_like(action) * self.hp.exploration_noise)",
                "action.add(torch.randn_like(action), alpha=self.sigma)",
            ),
        ],
    ),
    ".item()": ("", [in_update("self.last = loss.item()")]),
}
THIRD_OPTIMIZER = [
    in_init("self.log_scale = torch.zeros((), device=device, requires_grad=True)"),
    in_init("self.scale_optimizer = adam([self.log_scale])"),
    in_update("self.scale_optimizer.zero_grad()\n(self.log_scale - target.mean()).square().backward()"),
    in_update("self.scale_optimizer.step()\nloss = loss + self.log_scale.detach() * q1.mean()"),
]
GROUPS = '[{"params": self.critics[0].parameters()}, {"params": self.critics[1].parameters(), "lr": 1e-2}]'
FOLLOWABLE = {
    "noise buffer": [*SIGMA, ("* self.hp.exploration_noise", "* self.sigma")],
    "LambdaLR on a tensor, down to 0": [
        TENSOR_RATE,
        in_init(SCHEDULER),
        before("                run.begin_step()", "agent.scheduler.step()"),
    ],
    "third optimizer": THIRD_OPTIMIZER,
    "two groups": [("adam(self.critics.parameters())", f"adam({GROUPS})")],
    "tensor counter": [
        in_init("self.n = torch.zeros((), device=device)"),
        in_update("self.n += 1"),
        scale_loss("self.n"),
    ],
}
# LambdaLR would change a group's own rate, which is a float, so there the groups differ in eps.
ALL_FOLLOWABLE = [(old, new.replace('"lr": ', '"eps": ')) for old, new in sum(FOLLOWABLE.values(), [])]
CPU_OPTIMIZERS = {
    name: [("adam(self.critics.parameters())", f"torch.optim.{name}(self.critics.parameters(), 1e-3)")]
    for name in ("SGD", "RMSprop", "AdamW")
}


def check_refusal(script, name, **mode):
    cause, edits = UNFOLLOWABLE[name]
    changed = edited(script, *edits)
    with pytest.raises(changed.RunError) as refusal:
        train(changed, "run", **mode)
    assert cause in str(refusal.value) and "--no-compile --no-cuda-graphs" in str(refusal.value)
    assert checkpoint(Path("run"))["step"] == 30  # nothing was saved that had ignored the edit
    assert checkpoint(train(changed, "run", **mode | {"compile": False, "cuda_graphs": False}))["step"] == 120


@pytest.mark.parametrize("name", UNFOLLOWABLE)
def test_compile_refuses(name, traced):
    check_refusal(td3, name, **traced)


@pytest.mark.parametrize("name", UNFOLLOWABLE)
def test_a_cuda_graph_refuses(name, gpu):
    check_refusal(td3, name, device=gpu)


def test_every_script_refuses(script, traced):
    check_refusal(script, "counter", **traced)


@cache
def unedited_weights(script, **mode):
    return weights(train(script, "unedited", **mode))


def check_followed(edits, changes_weights=True, stops=(75,), script=td3, **mode):
    changed = edited(script, *edits)
    assert_resumes_exactly(changed, stops=stops, **mode) if stops else train(changed, "whole", **mode)
    eager = mode | {"compile": False, "cuda_graphs": False}
    expected, unedited = weights(train(changed, "eager", **eager)), unedited_weights(script, **eager)
    torch.testing.assert_close(weights(Path("whole")), expected, atol=1e-5, rtol=0)
    assert (len(expected) != len(unedited) or (expected - unedited).abs().max() > 1e-4) == changes_weights
    for name in {name for row in rows(Path("eager")) for name in row}:
        assert column(Path("whole"), name) == pytest.approx(column(Path("eager"), name), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", FOLLOWABLE | CPU_OPTIMIZERS)
def test_compile_follows(name, traced):
    check_followed((FOLLOWABLE | CPU_OPTIMIZERS)[name], **traced)


@pytest.mark.parametrize("edits", [ALL_FOLLOWABLE, FOLLOWABLE["two groups"]], ids=["all", "two groups"])
def test_a_cuda_graph_follows(edits, gpu):
    check_followed(edits, device=gpu)


@pytest.mark.compiler
def test_the_real_compiler_follows():
    one_update_to_compile = {"compile": True, "policy_frequency": 1}
    check_followed(ALL_FOLLOWABLE, stops=(), script=be_td3, **one_update_to_compile)
    assert set(column(Path("whole"), "bandit/arm")) == {0, 1}


@pytest.mark.parametrize("name", ["annealed noise", "LambdaLR", "counter"])
def test_an_eager_run_saves_the_python_values_of_an_edit(name):
    logged = in_loop('run.log({"updates": getattr(agent, "updates", 0)})')
    assert_resumes_exactly(edited(td3, *UNFOLLOWABLE[name][1], logged))
    assert column(Path("parts"), "updates")[-1] == (90 if name == "counter" else 0)


def test_a_learning_rate_from_numpy_leaves_a_checkpoint_that_loads():
    cosine = in_loop('agent.actor_optimizer.param_groups[0]["lr"] = 1e-3 * np.cos(run.step / 100)')
    assert_resumes_exactly(edited(td3, cosine))


def test_a_run_keeps_the_source_of_each_of_its_parts():
    train(td3, "run", total_timesteps=50)
    changed = edited(td3, scale_loss("2"))
    sources = {path.name: path.read_text("utf-8") for path in train(changed, "run").glob("source*")}
    assert sources == {
        f"source-from-step-{step}.txt": Path(script.__file__).read_text("utf-8")
        for step, script in [(0, td3), (50, changed)]
    }
