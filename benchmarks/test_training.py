"""Training steps of ResNet-18 and GPT-2, and the memory that they take, beside PyTorch."""

import numpy as np
import pytest

import cubepy as cb
from benchmarks import gpt2, models
from benchmarks.results import OURS, Row, Target
from benchmarks.timing import median_seconds
from cubepy import nn

EAGER = "PyTorch eager"
SETTINGS = {"lr": 0.001, "momentum": 0.9}
CHECKED_STEPS = 3


def our_step(pictures, labels):
    network = models.build("resnet18").train()
    optimizer = nn.optim.SGD(network.parameters(), **SETTINGS)

    @cb.jit
    def step(x, y):
        loss = nn.functional.cross_entropy(network(x), y)
        optimizer.step(loss.backward())
        return loss

    batch = cb.tensor(pictures), cb.tensor(labels)
    return lambda: step(*batch).item()


def their_step(torch, pictures, labels, device):
    from benchmarks.peers import twins

    network = twins.build("resnet18", device=device).train()
    optimizer = torch.optim.SGD(network.parameters(), **SETTINGS)
    x, y = torch.tensor(pictures, device=device), torch.tensor(labels, device=device)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@pytest.mark.headline
@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_resnet18_step(gpu, torch, any_torch, timed, report, small):
    (pictures,) = models.inputs("resnet18", 4, side=64) if small else models.inputs("resnet18", 32)
    batch = pictures, np.random.default_rng(0).integers(0, 1000, len(pictures))
    seconds, memory = {}, {}
    if torch is not None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with cb.device("cpu"):
        theirs = their_step(any_torch, *batch, "cpu" if torch is None else "cuda") if any_torch else our_step(*batch)
        expected = [theirs() for _ in range(CHECKED_STEPS)]
    if torch is not None:
        seconds[EAGER], memory[EAGER] = median_seconds(theirs), torch.cuda.max_memory_allocated() - before

    # Other options make another device, whose pool holds nothing from earlier cases.
    with cb.device(gpu.kind, memory_limit=2**40) as fresh:
        step = our_step(*batch)
        losses = [step() for _ in range(CHECKED_STEPS)]
        assert expected[-1] < 0.99 * expected[0]  # or the losses would say nothing of the gradients
        np.testing.assert_allclose(losses, expected, rtol=2e-3)
        seconds[OURS] = timed(step)
        memory[OURS] = fresh.memory_usage().reserved
    name = f"ResNet-18 training step, batch {len(pictures)}, f32"
    report(Row(name, seconds, [Target((EAGER,), 0.6)]))
    report(Row(f"{name}, memory", memory, [Target((EAGER,), 1 / 1.5)], "MiB"))


def their_gpt2_step(torch, sizes, weights, batch, device):
    """With autocast on a GPU, and in f32 without one."""
    from benchmarks.peers import twins

    network = twins.TrainedGPT2(sizes).to(device)
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    optimizer = torch.optim.AdamW(network.parameters(), gpt2.LEARNING_RATE, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=gpt2.LOSS_SCALE, enabled=device == "cuda")
    tokens, following = (torch.tensor(array, dtype=torch.int64, device=device) for array in batch)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(network(tokens).flatten(0, 1), following.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


@pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)
def test_gpt2_step(gpu, torch, any_torch, timed, report, small):
    sizes, rng = gpt2.Sizes(2, 2, 32, 101, 2, 16) if small else gpt2.Sizes(), np.random.default_rng(0)
    text = rng.integers(0, sizes.vocabulary, (sizes.batch, sizes.tokens + 1), np.int32)
    batch, seconds, memory = (text[:, :-1], text[:, 1:]), {}, {}
    with cb.device("cpu"):
        weights = {name: models.drawn(rng, name, x.shape) for name, x in gpt2.GPT2(sizes).state_dict().items()}

    with cb.device(gpu.kind, memory_limit=2**41) as fresh:
        network = gpt2.GPT2(sizes)
        network.load_state_dict(weights)
        step, given = cb.jit(gpt2.training_step(network)), list(map(cb.tensor, batch))
        losses = [step(*given).item() for _ in range(CHECKED_STEPS)]
        seconds[OURS] = timed(lambda: step(*given).item())
        memory[OURS] = fresh.memory_usage().reserved
    assert losses[-1] < 0.99 * losses[0]
    if torch is not None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    if torch is not None or (any_torch is not None and small):
        theirs = their_gpt2_step(any_torch, sizes, weights, batch, "cpu" if torch is None else "cuda")
        np.testing.assert_allclose(losses, [theirs() for _ in range(CHECKED_STEPS)], rtol=2e-3)
    if torch is not None:
        seconds[EAGER], memory[EAGER] = median_seconds(theirs), torch.cuda.max_memory_allocated() - before
    name = f"GPT-2 training step, {sizes.batch} x {sizes.tokens:,}, mixed f16"
    report(Row(name, seconds, [Target((EAGER,), 0.7)]))
    report(Row(f"{name}, memory", memory, [Target((EAGER,), 1 / 1.1)], "MiB"))
