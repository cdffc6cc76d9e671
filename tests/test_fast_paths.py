"""Everything that makes the update faster must leave it the same update."""

from types import SimpleNamespace

import pytest
import torch
from helpers import (
    TINY,
    assert_resumes_exactly,
    flags,
    make_learner,
    parameters,
    play_out_changes,
    recorded,
    run,
    train,
    weights,
)

import be_td3
import expddpg
import td3

MATMUL = torch.backends.mkldnn.matmul


def test_the_default_is_true_float32():
    a, b = torch.randn(2, 256, 256)
    exact = a.double() @ b.double()
    with td3.tune_torch(td3.Agent(3, 2, td3.Hyperparameters())):
        for product in (a @ b, torch.nn.functional.linear(a, b.T, torch.zeros(256))):
            assert (product - exact).norm() / exact.norm() < 2e-6  # bfloat16 gives 2e-3, and TF32 3e-4


@pytest.mark.parametrize(
    ("rounds", "device", "width", "routed"),
    [
        (False, "cpu", 256, True),
        (True, "cpu", 256, False),
        (False, "cuda:0", 256, False),
        (False, "cpu", 64, False),
    ],
)
def test_onednn_gets_large_cpu_products_unless_it_rounds(monkeypatch, rounds, device, width, routed):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, identity: a.bfloat16().float() if rounds else a)
    with td3.tune_torch(SimpleNamespace(device=device, hp=td3.Hyperparameters(hidden_size=width))):
        assert (MATMUL.fp32_precision == "bf16") == routed


CPU = torch.cpu.get_capabilities()


@pytest.mark.skipif(
    not CPU.get("avx512_bf16") or CPU.get("amx_bf16", False), reason="needs a CPU like AMD's Zen 4"
)
def test_training_gets_the_fast_float32_products():
    words = flags(**TINY | {"hidden_size": 256, "batch_size": 256, "total_timesteps": 32})
    said = run("td3.py", *words, ONEDNN_VERBOSE="1", WARM_START="").stdout
    assert said.count(",matmul,") > 20  # the probe is one, and each update makes over ten


def numerical_settings():
    tiny = 1e-310
    return torch.get_float32_matmul_precision(), MATMUL.fp32_precision, tiny * 1, torch.get_num_threads()


def test_the_callers_numerical_settings_return(script, monkeypatch):
    before, seen = numerical_settings(), []
    monkeypatch.setattr(script.Run, "record_losses", lambda *_: seen.append(torch.get_num_threads()))
    train(script, "run", threads=2, total_timesteps=31)
    assert seen == [2] and numerical_settings() == before and before[2] > 0


def test_a_trace_sees_a_new_arm_and_new_rows(script, stateful_settings, traced):
    _, eager, *eager_rest = make_learner(script, **stateful_settings)
    expected = play_out_changes(eager, *eager_rest)
    args, agent, buffer, update = make_learner(script, **stateful_settings, **traced)
    graph = recorded(script, update, agent, args)
    assert play_out_changes(agent, buffer, graph) == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(parameters(agent), parameters(eager), atol=2e-6, rtol=0)
    assert min(expected[6:]) > 10 * max(expected[:6])  # the new rows, with their large rewards, were sampled


def test_the_update_never_waits_on_the_host(script, stateful_settings):
    # The meta device has no values, so .item(), bool() and .cpu() all raise. Fused Adam has no meta kernel.
    _, agent, _, update = make_learner(script, device="meta", **stateful_settings)
    agent.actor_optimizer.step = agent.critic_optimizer.step = lambda: None
    assert update().is_meta
    assert agent.act(torch.zeros(3, device="meta"), explore=True).is_meta


@pytest.mark.compiler
def test_the_compiled_bfloat16_update_matches_eager_float32():  # test_edits.py has compiled float32
    _, eager, *eager_rest = make_learner(be_td3)
    initial = parameters(eager).clone()
    expected = play_out_changes(eager, *eager_rest)
    args, agent, buffer, update = make_learner(be_td3, compile=True)
    be_td3.use_bfloat16(agent)
    losses = play_out_changes(agent, buffer, recorded(be_td3, update, agent, args))
    assert losses == pytest.approx(expected, rel=1e-2)
    assert (parameters(agent) - parameters(eager)).norm() < 0.1 * (parameters(eager) - initial).norm()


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


@pytest.mark.parametrize(
    ("device", "capabilities", "noted"),
    [
        ("cpu", {"avx2": True, "avx512_bf16": False}, True),
        ("cpu", {"avx512_bf16": True}, False),
        ("cpu", {"neon": True, "bf16": True}, False),
        ("cuda:0", {"avx512_bf16": False}, False),
    ],
)
def test_bfloat16_says_when_the_cpu_lacks_it(monkeypatch, capsys, device, capabilities, noted):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    td3.use_bfloat16(SimpleNamespace(device=device, modules=list))
    assert ("no bfloat16 instructions" in capsys.readouterr().out) == noted


def test_bfloat16_resumes_exactly():
    assert_resumes_exactly(be_td3, precision="bf16")


def test_a_run_resumes_exactly_around_the_recording(traced):
    assert_resumes_exactly(be_td3, stops=(31, 32, 33, 34), precision="bf16", **traced)


@pytest.mark.compiler
def test_a_compiled_run_resumes_exactly():
    assert_resumes_exactly(expddpg, compile=True)  # the smallest update, since each part compiles anew


@pytest.mark.compiler
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs wider vectors than AVX2"
)
def test_code_compiled_for_one_vector_width_is_not_reused_for_another(tmp_path):
    # Nodes of a cluster may share a cache, and differ in their CPUs.
    words = ["expddpg.py", "--compile", *flags(**TINY | {"hidden_size": 32, "total_timesteps": 40})]
    run(*words, "--run-dir", "native")
    run(*words, "--run-dir", "narrow", ATEN_CPU_CAPABILITY="avx2", WARM_START="")
    torch.testing.assert_close(weights(tmp_path / "narrow"), weights(tmp_path / "native"), atol=1e-4, rtol=0)
