"""Everything that makes the update faster must leave it the same update."""

import pytest
import torch
from helpers import (
    TINY,
    assert_same_run,
    flags,
    make_learner,
    parameters,
    play_out_changes,
    run,
    train,
    weights,
)

import be_td3
import td3


def test_the_default_is_true_float32():
    td3.configure_torch(td3.Args(device="cpu"))
    a, b = torch.randn(2, 256, 256)
    exact = a.double() @ b.double()
    for product in (a @ b, torch.nn.functional.linear(a, b.T, torch.zeros(256))):
        assert (product - exact).norm() / exact.norm() < 2e-6  # bfloat16 gives 2e-3, and TF32 3e-4


@pytest.mark.parametrize("cpu", [{"avx512_bf16": True, "amx_bf16": True}, {"bf16": True}, {"avx2": True}])
def test_a_cpu_that_could_round_is_not_routed(monkeypatch, cpu):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    td3.configure_torch(td3.Args(device="cpu"))
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_a_trace_sees_a_new_arm_and_new_rows(script, stateful_settings):
    _, eager, *eager_rest = make_learner(script, **stateful_settings)
    expected = play_out_changes(eager, *eager_rest)
    _, agent, buffer, update = make_learner(script, **stateful_settings)
    graph = torch.no_grad()(script.trace(update, agent))
    assert play_out_changes(agent, buffer, graph) == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(parameters(agent), parameters(eager), atol=2e-6, rtol=0)
    assert min(expected[6:]) > 10 * max(expected[:6])  # the new rows, with their large rewards, were sampled


def test_the_update_never_waits_on_the_host(script, stateful_settings):
    # The meta device has no values, so .item(), bool() and .cpu() all raise. Fused Adam has no meta kernel.
    _, agent, _, update = make_learner(script, device="meta", **stateful_settings)
    agent.actor_optimizer.step = agent.critic_optimizer.step = lambda: None
    assert update().is_meta
    assert agent.act(torch.zeros(3, device="meta"), explore=True).is_meta


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2)])
def test_the_compiled_update_matches_eager_float32(precision, tolerance):
    _, eager, *eager_rest = make_learner(be_td3)
    initial = parameters(eager).clone()
    expected = play_out_changes(eager, *eager_rest)
    args, agent, buffer, update = make_learner(be_td3, compile=True)
    if precision == "bf16":
        be_td3.use_bfloat16(agent)
    losses = play_out_changes(agent, buffer, be_td3.accelerate(update, agent, args))
    assert losses == pytest.approx(expected, rel=tolerance)
    assert (parameters(agent) - parameters(eager)).norm() < 10 * tolerance * (
        parameters(eager) - initial
    ).norm()


def test_bfloat16_keeps_twin_critics_apart():
    _, agent, buffer, _ = make_learner(td3, hidden_size=256, rows=200)
    for critic in agent.critics:
        critic.layers[-1].bias.data.fill_(125)  # bfloat16 steps by 0.5 here
    observation, action, *_ = buffer.sample(200)
    exact = agent.critics[0](observation, action)
    td3.use_bfloat16(agent)
    q1, q2 = (critic(observation, action) for critic in agent.critics)
    assert (q1 != q2).all()
    assert 0 < (q1 - exact).abs().max() < 0.01


@pytest.mark.parametrize("mode", [{"precision": "bf16"}, {"precision": "bf16", "compile": True}])
def test_fast_modes_resume_exactly(tmp_path, mode):
    train(be_td3, tmp_path / "parts", total_timesteps=75, **mode)
    assert_same_run(train(be_td3, tmp_path / "parts", **mode), train(be_td3, tmp_path / "whole", **mode))


def test_code_compiled_for_one_vector_width_is_not_reused_for_another(tmp_path):
    # Nodes of a cluster may share a cache, and differ in their CPUs.
    words = ["expddpg.py", "--compile", *flags(**TINY | {"hidden_size": 32, "total_timesteps": 40})]
    run(*words, "--run-dir", "native")
    run(*words, "--run-dir", "narrow", ATEN_CPU_CAPABILITY="avx2")
    torch.testing.assert_close(weights(tmp_path / "narrow"), weights(tmp_path / "native"), atol=1e-4, rtol=0)
