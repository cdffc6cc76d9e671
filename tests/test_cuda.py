"""The GPU path: on a real GPU where there is one, and on emulated_gpu.py elsewhere."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    assert_same_run,
    column,
    edited,
    make_learner,
    parameters,
    play_out_changes,
    recorded,
    train,
    weights,
)

import be_td3

EVALUATED = {"eval_frequency": 50, "eval_episodes": 2, "gamma": 0.5, "total_timesteps": 100}
needs_kernels = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real CUDA GPU")


def test_graph_equals_eager_as_the_arm_changes_and_rows_arrive(script, stateful_settings, gpu):
    _, eager, *eager_rest = make_learner(script, gpu, **stateful_settings)
    expected = play_out_changes(eager, *eager_rest)
    args, agent, buffer, update = make_learner(script, gpu, **stateful_settings)
    losses = play_out_changes(agent, buffer, recorded(script, update, agent, args))
    assert losses == pytest.approx(expected, rel=1e-5)
    assert min(losses[6:]) > 10 * max(losses[:6])
    torch.testing.assert_close(parameters(agent).cpu(), parameters(eager).cpu())


def test_each_replay_draws_fresh_noise(script, gpu):
    args, agent, buffer, _ = make_learner(script, gpu)
    observation = torch.zeros(3, device=gpu)
    for draw in (lambda: agent.act(observation, explore=True), lambda: buffer.sample(32).reward):
        replay = recorded(script, draw, agent, args)
        assert len({tuple(replay().flatten().tolist()) for _ in range(10)}) == 10


def check_whole_runs(script, gpu, **settings):
    """With graphs, a run equals the same run in parts, and the same run without them."""
    settings |= EVALUATED | {"device": gpu}
    assert_resumes_exactly(script, **settings)
    eager = train(script, "eager", cuda_graphs=False, **settings)
    assert_same_run(eager.with_name("whole"), eager)
    assert len(column(eager, "eval/q_bias")) == 2


def test_whole_runs(script, stateful_settings, gpu):
    check_whole_runs(script, gpu, **stateful_settings)


FAULTS = {
    "a frozen buffer size": ("% self.size", "% min(self.added, len(self.rows))", "would ignore"),
    "a missing clone": ("loss.clone()", "loss", "assert"),
    "a missing .to": (".to(agent.device)", "", "device"),
    "an unrestored generator": (
        "            set_generators(state)",
        "            torch.set_rng_state(state['cpu_rng'])",
        "assert",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_whole_runs_expose(fault, gpu):
    *edit, symptom = FAULTS[fault]
    faulty = edited(be_td3, edit)
    with pytest.raises(AssertionError if symptom == "assert" else (faulty.RunError, RuntimeError)) as failure:
        check_whole_runs(faulty, gpu)
    assert symptom == "assert" or symptom in str(failure.value)


def test_a_frozen_buffer_size_shows_in_the_weights_too(gpu):
    unchecked = ("for name in changes:", "for name in ():")
    with pytest.raises(AssertionError):
        check_whole_runs(edited(be_td3, FAULTS["a frozen buffer size"][:2], unchecked), gpu)


@pytest.mark.parametrize(
    "mode", [{"precision": "bf16"}, pytest.param({"compile": True}, marks=needs_kernels)]
)
def test_other_modes_resume_exactly(mode, gpu):
    assert_resumes_exactly(be_td3, device=gpu, **mode)


def test_an_environment_that_seeds_torch_leaves_the_gpus_generator_alone(gpu):
    plain, seeding = (train(be_td3, kind, kind, device=gpu) for kind in ("Drift", "FixedSeed"))
    assert torch.equal(weights(plain), weights(seeding))


def test_a_run_moves_between_devices(tmp_path, gpu):
    for steps, device in [(60, "cpu"), (100, gpu), (170, "cpu"), (200, gpu)]:
        train(be_td3, tmp_path, device=device, total_timesteps=steps)
    losses = column(tmp_path, "losses/critic_loss")
    assert len(losses) == 2 and np.isfinite(losses).all()


def test_each_capture_starts_without_garbage_and_ends_before_its_replays(gpu):
    """Otherwise a capture may abort, or a replay on a busy GPU may repeat the run's first noise."""
    events, capture, synchronize = [], torch.cuda.graph, torch.cuda.synchronize

    @contextmanager
    def watched(*arguments, **options):
        assert torch.compiler.config.force_cudagraph_gc
        with capture(*arguments, **options):
            yield
        events.append("captured")

    with pytest.MonkeyPatch.context() as patch, torch.compiler.config.patch(force_cudagraph_gc=False):
        patch.setattr(torch.cuda, "graph", watched)
        patch.setattr(torch.cuda, "synchronize", lambda: events.append("wait") or synchronize())
        args, agent, _, update = make_learner(be_td3, gpu)
        replay = recorded(be_td3, update, agent, args)
        for _ in range(2):
            replay()
    assert events[-2:] == ["captured", "wait"]


@needs_kernels
def test_learns_pendulum(script, tmp_path):
    size = {"hidden_size": 256, "batch_size": 256, "buffer_size": 20_000, "learning_starts": 1000}
    steps = {"total_timesteps": 20_000, "eval_frequency": 5000}
    train(script, tmp_path, env_id="Pendulum-v1", device="cuda", learning_rate=1e-3, **size, **steps)
    assert max(column(tmp_path, "eval/episodic_return")) > -400  # a random policy scores about -1200
