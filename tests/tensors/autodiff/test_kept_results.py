"""Small results that a loop keeps do not keep the large arrays that they came from."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn

MIB = 1 << 20


@pytest.mark.parametrize("since_a_check", [0, 36 * MIB])
@pytest.mark.parametrize("keep", ["detached", "tracked", "total", "accuracy", "replayed"])
def test_kept_scalars_hold_no_activations(cpu, keep, since_a_check):
    cpu._queue.pool.lent = since_a_check
    net, x = nn.Linear(8, 1024), cb.ones((512, 8))  # so each step has activations of 2 MiB, and uploads none
    optimizer, fast = nn.optim.SGD(net.parameters(), 1e-4), cb.jit(cb.no_grad()(net))
    kept, expected, total, start, most = [], [], cb.zeros(()), cpu.memory_usage().used, 0
    for _ in range(120):
        if keep in ("accuracy", "replayed"):
            with cb.no_grad():
                logits = fast(x) if keep == "replayed" else net(x)
                cb.realize(logits)
                kept.append((logits.argmax(1) == 0).mean())
        else:
            loss = (net(x) ** 2).mean()
            optimizer.step(loss.backward())
            total += loss if keep == "total" else 0
            kept.append(loss if keep == "tracked" else loss.detach())
        most = max(most, cpu.memory_usage().used - start)
        expected.append(None if len(kept) % 50 else kept[-1].item())
    assert most < 80 * MIB
    assert [kept[k].item() for k in (49, 99)] == [expected[49], expected[99]]
    assert keep != "total" or total.item() == pytest.approx(sum(loss.item() for loss in kept), rel=1e-5)


def test_a_recent_loss_keeps_its_graph_and_an_old_one_says_that_it_has_none(cpu):
    w = cb.ones((), requires_grad=True)
    optimizer, losses = nn.optim.SGD([w], 0.125), []
    for _ in range(6):
        losses.append(w * w)
        optimizer.step(losses[-1].backward())
    np.testing.assert_allclose(losses[2].backward()[w].item(), 2 * 0.75**2)
    with pytest.raises(cb.CubeError, match="graph was freed"):
        losses[0].backward()
